"""Autocast's mark on the backward pass: each op runs in its forward op's type, and gradients are cast between."""

from enum import IntEnum

from dryfit.predict.edits.precision_casts import Casts
from dryfit.predict.edits.precision_forward import Forward, Node
from dryfit.predict.edits.precision_rules import POLICIES, Policy
from dryfit.records.graph import Call, Op

_SUMS = ("aten.add", "aten.add_")
_BY_POLICY = {Policy.LOWER: Node(True, True), Policy.FLOAT32: Node(False, False)}


class _Need(IntEnum):
    """The type in which later ops want a gradient. The greatest among its readers counts."""

    HALF = 0
    EITHER = 1
    FLOAT32 = 2


class Backward:
    def __init__(self, casts: Casts, forward: Forward) -> None:
        self._casts, self._forward, self._graph = casts, forward, casts.graph
        self._unlinked = [_node_by_name(call) for call in casts.graph.calls]
        self._made_by: dict[int, int] = {}
        """The node behind each buffer that a backward op wrote."""
        self._copies: dict[int, tuple[int, int | None]] = {}
        """The cast of a gradient, and the node that it is for if it covers only a part."""

    def run(self, positions: range) -> None:
        graph, needs = self._graph, self._needs(positions)
        self._casts.stay_wide.update(buffer for buffer, need in needs.items() if need is _Need.FLOAT32)
        for position in positions:
            op, node = graph.ops[position], self._node(graph.ops[position])
            call, inputs = graph.calls[op.call], list(op.inputs)
            if call.name in _SUMS:
                is_half = self._sums_in_half(op, call, needs)
                node = Node(is_half, is_half)
            if node:
                for index in self._casts.castable[op.call]:
                    inputs[index] = self._input(position, op, index, node)
            self._casts.emit(position, inputs, node.gradients if node else None)
            for buffer in op.outputs if call.kind != "view" else ():
                self._made_by[buffer] = op.node
                self._copies.pop(buffer, None)

    def _node(self, op: Op) -> Node | None:
        return self._forward.nodes.get(-op.node) or self._unlinked[op.call]

    def _needs(self, positions: range) -> dict[int, _Need]:
        graph, needs = self._graph, dict[int, _Need]()
        for op in reversed(graph.ops[positions.start : positions.stop]):
            call = graph.calls[op.call]
            if call.kind == "view":
                continue
            if call.name in _SUMS:
                outlives = graph.buffers[op.outputs[0]].freed_at > positions.stop
                need = max(needs.get(op.outputs[0], _Need.EITHER), _Need.EITHER if outlives else _Need.HALF)
                needs[op.outputs[0]] = need
            else:
                node = self._node(op)
                need = _Need.EITHER if node is None else _Need.HALF if node.output else _Need.FLOAT32
            for buffer in op.inputs:
                if needs.get(buffer, -1) < need:
                    needs[buffer] = need
        return needs

    def _sums_in_half(self, op: Op, call: Call, needs: dict[int, _Need]) -> bool:
        """Autograd adds up the gradients of a tensor in that tensor's type, which the sum's readers reveal."""
        if call.inputs[0].written:
            return op.inputs[0] in self._casts.half
        need = needs[op.outputs[0]]
        return self._casts.half.issuperset(op.inputs) if need is _Need.EITHER else need is _Need.HALF

    def _input(self, position: int, op: Op, index: int, node: Node) -> int:
        buffer, call = op.inputs[index], self._graph.calls[op.call]
        maker = self._made_by.get(buffer)
        wants_half = node.output if node.inputs is None and maker not in (None, op.node) else node.inputs
        if wants_half is None or buffer < 0 or call.inputs[index].written:
            return buffer
        copy = (
            self._saved_copy(buffer, wants_half, call) if maker is None else self._gradient_copy(buffer, wants_half, op)
        )
        if copy is None:
            if call.kind == "view" or wants_half == (buffer in self._casts.half):
                return buffer
            copy = self._casts.cast(position, buffer, call.inputs[index])
            self._copies[buffer] = copy, None if self._casts.is_whole(buffer, call.inputs[index]) else op.node
        self._casts.originals.read_copy(position, buffer, copy)
        return copy

    def _saved_copy(self, buffer: int, is_half: bool, call: Call) -> int | None:
        """Nodes run last to first, and so ask for a buffer's casts in that order."""
        if not (copies := self._forward.saved.get((buffer, is_half))):
            return None
        return copies.pop() if len(copies) > 1 and call.kind != "view" else copies[-1]

    def _gradient_copy(self, buffer: int, is_half: bool, op: Op) -> int | None:
        copy, node = self._copies.get(buffer, (None, None))
        return copy if node in (None, op.node) and is_half == (copy in self._casts.half) else None


def _node_by_name(call: Call) -> Node | None:
    """For an op that is tied to no forward op, such as one in a custom autograd function."""
    if call.kind == "pointwise":
        return None
    return _BY_POLICY.get(POLICIES.get(call.name.removesuffix("_backward"), Policy.PROMOTE))
