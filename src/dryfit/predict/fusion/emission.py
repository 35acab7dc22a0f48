"""Describe scheduled kernels as calls, and give each value that they write a buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dryfit.predict.fusion.dataflow import Kind, Node, Storage, Value
from dryfit.predict.fusion.operators import short_name
from dryfit.predict.fusion.scheduling import Group, is_split
from dryfit.predict.fusion.target import Target
from dryfit.records.graph import FUSED, Call, Operand

# combo_kernel_max_num_args in torch/_inductor/config.py.
_MOST_ARGUMENTS = 250


class Launch(NamedTuple):
    call: Call
    origin: int
    inputs: list[Storage]
    outputs: list[Storage]


def launches(groups: Sequence[Group], target: Target) -> list[Launch]:
    last_reader = {value.storage: group for group in groups for value in group.loads}
    loaded = {value for group in groups for value in group.loads}
    result = []
    for group in groups:
        node = group.bodies[-1].node
        if group.kind is Kind.LIBRARY:
            inputs, outputs = [read.value for read in node.reads], node.outputs[: len(node.call.outputs)]
            result.append(Launch(node.call, node.origin, _storages(inputs), _storages(outputs)))
        elif written := [value for value in group.makes if value.kept or value in loaded]:
            spent = [value for value in group.loads if last_reader[value.storage] is group]
            _write_over(spent, written, group, last_reader)
            call = _fused_call(group, written, target)
            result.append(Launch(call, node.origin, _storages(list(group.loads)), _storages(written)))
    return result


def _storages(values: Sequence[Value]) -> list[Storage]:
    return [value.storage for value in values]


def _write_over(spent: list[Value], written: list[Value], group: Group, last_reader: dict[Storage, Group]) -> None:
    """A kernel puts its result where its input was, if nothing else needs that. Saved values are donated too."""
    backward = group.bodies[-1].node.backward
    if group.kind in (Kind.SCATTER, Kind.LISTS):
        return
    free = [
        value
        for value in spent
        if value.storage.slot is None and value not in group.out_of_order and (backward or not value.storage.saved)
    ]
    for value in written:
        # A recorded buffer keeps its kind, so a gradient must not start life as a saved activation.
        allowed = (each for each in free if value.storage.slot is None or not each.storage.saved)
        fitting = (each for each in allowed if _is_same_size(each, value))
        if not value.storage.shared and (old := next(fitting, None)):
            free.remove(old)
            old.storage.slot = value.storage.slot
            old.storage.saved |= value.storage.saved
            last_reader[old.storage] = last_reader.get(value.storage, group)
            value.storage = old.storage


def _is_same_size(one: Value, other: Value) -> bool:
    return (one.size_bytes, one.operand.element_bytes) == (other.size_bytes, other.operand.element_bytes)


def _fused_call(group: Group, written: list[Value], target: Target) -> Call:
    changed = {value.storage for value in written}
    inputs = tuple(
        _flat(value, "loads", value.size_bytes * share, value.storage in changed)
        for value, share in group.loads.items()
    )
    outputs = tuple(_flat(value, "", _stored_bytes(value, group)) for value in written)
    work = {part: min(part.loop.elements, _reach(body.node)) for body in group.bodies for part in body.parts}
    attributes = {
        "ops": sorted({short_name(part.call) for part in work}),
        "pattern": _pattern(group, list(work)),
        "launches": _launch_count(group, len(inputs) + len(outputs), target),
        "steps": sum(part.steps * elements for part, elements in work.items()),
        "transcendentals": sum(elements for part, elements in work.items() if part.transcendental),
    }
    return Call(FUSED, inputs, outputs, attributes)


def _reach(node: Node) -> int:
    """How many times a loop works out what is inlined in it."""
    return node.loop.elements * (node.steps if node.kind is Kind.WINDOW else 1)


def _stored_bytes(value: Value, group: Group) -> int:
    whole = group.kind is not Kind.SCATTER
    return value.size_bytes if whole else group.loop.elements * value.operand.element_bytes


def _flat(value: Value, name: str, size_bytes: float, written: bool = False) -> Operand:
    """Only the elements that the kernel touches."""
    element_bytes = value.operand.element_bytes
    return Operand(name, (math.ceil(size_bytes / element_bytes),), (1,), value.operand.dtype, element_bytes, written)


def _pattern(group: Group, parts: list[Node]) -> str:
    if group.loop.length > 1:
        return "rows" if group.loop.along_memory else "columns"
    kinds = {part.kind for part in parts}
    named = ((Kind.SCATTER, "scatter"), (Kind.WINDOW, "window"), (Kind.RANDOM, "random"))
    return next((name for kind, name in named if kind in kinds), "pointwise")


def _launch_count(group: Group, arguments: int, target: Target) -> int:
    if group.kind is Kind.CONCATENATION:
        return len(group.bodies[0].node.reads)
    if group.kind is Kind.LISTS:
        return math.ceil(arguments / _MOST_ARGUMENTS)
    return 1 + any(is_split(body.node.loop, target) for body in group.bodies)
