"""Turn recorded ops, which change buffers in place, into dataflow, as functionalisation does."""

from collections.abc import Sequence
from typing import NamedTuple

from dryfit.predict.fusion.dataflow import Kind, Node, Read, Storage, Value
from dryfit.predict.fusion.operators import is_pointwise
from dryfit.records.graph import Call, Operand

_COPIES = ("aten._to_copy", "aten.clone")


class Slot(NamedTuple):
    """What the compiler may know of one of a piece's buffers."""

    size_bytes: int
    is_weight: bool
    is_given: bool
    """Made before the compiled code ran."""
    escapes: bool
    """Something outside the piece reads it or holds it."""
    may_be_returned: bool
    """Freed just as the compiled code returned, as both its local variables and its unused results are."""


class Step(NamedTuple):
    """A recorded op, with slots in place of buffers."""

    call: Call
    backward: bool
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def changed(self) -> dict[int, Operand]:
        return {slot: each for slot, each in zip(self.inputs, self.call.inputs, strict=True) if each.written}


def lift(steps: Sequence[Step], slots: Sequence[Slot]) -> list[Node]:
    """Every op becomes a library node, but for copies that change nothing or were made before."""
    lifter = _Lifter(steps, slots)
    nodes = [node for origin, step in enumerate(steps) if (node := lifter.node(origin, step))]
    lifter.bind_results({read.value for node in nodes for read in node.reads})
    return nodes


class _Lifter:
    def __init__(self, steps: Sequence[Step], slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._values: dict[int, Value] = {}
        self._inputs: set[int] = set()
        self._made: dict[int, Value] = {}
        self._changed = {slot for step in steps for slot in step.changed}
        # Only the partitioner merges common subexpressions, and it runs only for training.
        self._merges_copies = any(step.backward for step in steps)
        self._copies: dict[object, Value] = {}

    def node(self, origin: int, step: Step) -> Node | None:
        call = step.call
        reads = [self._read(slot, operand) for slot, operand in zip(step.inputs, call.inputs, strict=True)]
        copy = self._copy_key(step, reads)
        if copy and (same := reads[0].value if _changes_nothing(call) else self._copies.get(copy)):
            self._values[step.outputs[0]] = same
            return None
        unreturned = [(slot, operand) for slot, operand in step.changed.items() if slot not in step.outputs]
        results = (*zip(step.outputs, call.outputs, strict=True), *unreturned)
        outputs = [self._write(slot, operand, step) for slot, operand in results]
        if copy and self._merges_copies and not step.backward:
            self._copies[copy] = outputs[0]
        return Node(Kind.LIBRARY, call, origin, step.backward, reads, outputs)

    def bind_results(self, read: set[Value]) -> None:
        for index, value in self._made.items():
            slot = self._slots[index]
            value.kept = slot.escapes or (slot.may_be_returned and value not in read)
            if slot.escapes or slot.may_be_returned:
                value.storage.slot = index
                value.storage.shared |= index in self._inputs

    def _read(self, index: int, operand: Operand) -> Read:
        if index not in self._values:
            self._inputs.add(index)
            slot = self._slots[index]
            storage = Storage(slot.size_bytes, index)
            self._values[index] = Value(operand, storage, is_weight=slot.is_weight, is_given=slot.is_given)
        value = self._values[index]
        share = min(operand.distinct_bytes / value.size_bytes, 1) if value.size_bytes else 1
        return Read(value, share, share == 1)

    def _write(self, index: int, operand: Operand, step: Step) -> Value:
        size_bytes = self._slots[index].size_bytes
        replaces = is_pointwise(step.call) and operand.distinct_bytes >= size_bytes
        in_place = index in step.inputs and not replaces
        value = Value(operand, self._values[index].storage if in_place else Storage(size_bytes))
        value.storage.shared = in_place
        self._values[index] = self._made[index] = value
        return value

    def _copy_key(self, step: Step, reads: list[Read]) -> object:
        """Equal for copies that hold the same. A record has no offsets, so those of slices are never equal."""
        if step.call.name not in _COPIES or len(reads) != 1 or len(step.outputs) != 1 or reads[0].share < 1:
            return None
        if self._slots[step.outputs[0]].escapes or not self._changed.isdisjoint((*step.inputs, *step.outputs)):
            return None
        return reads[0].value, step.call.inputs, step.call.outputs


def _changes_nothing(call: Call) -> bool:
    (source,), (result,) = call.inputs, call.outputs
    return (source.shape, source.strides, source.dtype) == (result.shape, result.strides, result.dtype)
