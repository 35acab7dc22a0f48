"""Autocast in the forward pass: the casts that each op asks for, and what autograd then saves."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.edits.precision_casts import Casts
from dryfit.predict.edits.precision_composites import Policies
from dryfit.predict.edits.precision_rules import Policy
from dryfit.records.graph import AS_FLOAT, Op

_FACTORIES = ("aten.empty", "aten.zeros", "aten.ones", "aten.full", "aten.rand", "aten.randn")
_WANTS_HALF = {Policy.LOWER: True, Policy.FLOAT32: False}


class Node(NamedTuple):
    """What an op leaves to its backward ops. Each field says whether something is in half precision."""

    output: bool
    inputs: bool | None = None
    """Set if the op was given casts, all of one type."""
    gradients: bool | None = None
    """Set if the backward kernel changes type as the forward one did."""


class _Widened(NamedTuple):
    copy: int
    scope: int | None
    """Where a kernel has read it. Beyond that module, the script is taken to mean the original again."""


class Forward:
    def __init__(self, casts: Casts) -> None:
        self._casts, self._graph = casts, casts.graph
        self._policies = Policies(casts.graph, casts.dtype)
        optimizers = casts.graph.sites.optimizers
        self._trained = {weight for each in optimizers for group in each.groups for weight in group}
        self.nodes: dict[int, Node] = {}
        self.saved: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        """By buffer, and whether they are half: the casts that backward ops may ask for, oldest first."""
        self._cache: dict[int, int] = {}
        self._widened: dict[int, _Widened] = {}
        self._made_in_pass: list[int] = []
        self._made_to_match: set[int] = set()
        self._last_node = 0

    def run(self, position: int, op: Op, autocast: bool) -> None:
        casts, call = self._casts, self._graph.calls[op.call]
        inputs = [self._as_meant(buffer, op) for buffer in op.inputs] if self._widened else list(op.inputs)
        if call.name == AS_FLOAT and inputs[0] in casts.half:
            self._widen(position, op)
            return
        wants_half = False if self._widened and tuple(inputs) != op.inputs else None
        policy = self._policies.at(position) if autocast else Policy.PROMOTE
        if autocast and call.name in _FACTORIES and call.attributes.get("dtype") == "float32":
            self._made_to_match.update(op.outputs)
        elif not self._made_to_match.isdisjoint(inputs):
            self._match([inputs[index] for index in casts.castable[op.call]])
        if policy in _WANTS_HALF and call.kind != "view":
            wants_half = _WANTS_HALF[policy]
            for index in casts.castable[op.call]:
                if (inputs[index] in casts.half) != wants_half and inputs[index] >= 0:
                    inputs[index] = self._cast(position, op, index, inputs[index])
        narrows_back = policy is Policy.FLOAT32_RESULT and "softmax" in call.name and inputs[0] in casts.half
        is_half = casts.emit(position, inputs, False if policy is Policy.FLOAT32_RESULT else None)
        if is_half and call.kind != "view":
            self._made_in_pass.append(position)
        if op.node > 0 and op.node != self._last_node:
            self._last_node = op.node
            self.nodes[op.node] = Node(is_half, wants_half, narrows_back or None)

    def leave_autocast(self, position: int) -> None:
        for copy in self._cache.values():
            self._casts.rewriter.keep_buffer(copy, position)
        self._cache.clear()
        self._made_in_pass.clear()

    def widen_outputs(self, stop: int) -> None:
        """Accelerate turns what a model returns into float32: whatever is alive but not kept for backward."""
        graph, rewriter = self._graph, self._casts.rewriter
        for position in self._made_in_pass:
            op = graph.ops[position]
            result, buffer = op.outputs[0], rewriter.buffers[op.outputs[0]]
            outlives = buffer.freed_at > stop or (buffer.freed_at == stop and position == self._made_in_pass[-1])
            if outlives and buffer.kind == "temporary" and buffer.allocated_at == position:
                copy = self._casts.cast(stop - 1, result, graph.calls[op.call].outputs[0])
                self._casts.append_queued(stop - 1)
                rewriter.keep_buffer(copy, buffer.freed_at)
                rewriter.buffers[result] = replace(buffer, freed_at=stop)
                self._widened[result] = _Widened(copy, None)
                self.saved[result, False].append(copy)

    def _match(self, floats: list[int]) -> None:
        """A model that names a new tensor's type nearly always takes it from the tensor that it is for."""
        if others := set(floats) - self._made_to_match:
            for buffer in self._made_to_match.intersection(floats) if others <= self._casts.half else ():
                self._casts.halve(buffer)
            self._made_to_match.difference_update(floats)

    def _cast(self, position: int, op: Op, index: int, source: int) -> int:
        """A weight that trains is cast once for the whole region. Anything else is cast at every use."""
        casts, operand = self._casts, self._graph.calls[op.call].inputs[index]
        is_weight = casts.is_whole(source, operand) and self._graph.buffers[source].kind == "weight"
        if is_weight and (source in self._trained or not self._trained):
            if source not in self._cache:
                self._cache[source] = casts.cast(position, source, operand)
                self.saved[source, True] = [self._cache[source]]
            return self._cache[source]
        copy = casts.cast(position, source, operand)
        if self._graph.scopes[op.scope].role != "evaluation" and self._graph.calls[op.call].name != "aten.clone":
            self.saved[op.inputs[index], copy in casts.half].append(copy)
        return copy

    def _widen(self, position: int, op: Op) -> None:
        copy = self._casts.cast(position, op.inputs[0], self._graph.calls[op.call].inputs[0])
        self._casts.rewriter.replace_op(position, ())
        self._casts.append_queued(position)
        self._widened[op.inputs[0]] = _Widened(copy, None)
        self.saved[op.inputs[0], False].append(copy)

    def _as_meant(self, buffer: int, op: Op) -> int:
        """In float32, ``x`` and ``x.float()`` are one buffer, so the graph cannot say which an op reads."""
        if (widened := self._widened.get(buffer)) is None:
            return buffer
        is_dead = self._casts.rewriter.buffers[buffer].freed_at != self._graph.buffers[buffer].freed_at
        if widened.scope not in (None, op.scope) and not is_dead:
            del self._widened[buffer]
            return buffer
        if self._graph.calls[op.call].kind != "view":
            self._widened[buffer] = _Widened(widened.copy, op.scope)
        return widened.copy
