"""Autocast sees the call that the script made, and the graph has its parts. Some are told by their neighbours."""

from collections.abc import Callable

from dryfit.predict.edits.precision_attention import unfused_attention
from dryfit.predict.edits.precision_rules import Policy, policy_of
from dryfit.records.graph import Call, Graph

_NLL_LOSSES = ("aten.nll_loss_forward", "aten.nll_loss2d_forward")
_PRODUCTS = ("aten.mm", "aten.bmm")
# How many ops, most of them views, may lie between two parts of one call.
_REACH = 6


class Policies:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self._graph = graph
        self._by_call = [policy_of(call, dtype) for call in graph.calls]
        parts = {
            "aten._log_softmax": self._in_cross_entropy,
            "aten.clone": self._in_matmul,
            "aten.add": self._in_linear,
            "aten.add_": self._in_linear,
        }
        self._as_part: list[Callable[[int], Policy | None] | None] = [parts.get(call.name) for call in graph.calls]
        # Attention with no fused kernel widens its arguments again.
        self._widened = {position for each in unfused_attention(graph) for position in each.positions}

    def at(self, position: int) -> Policy:
        if position in self._widened:
            return Policy.FLOAT32
        call = self._graph.ops[position].call
        as_part = self._as_part[call]
        return (as_part and as_part(position)) or self._by_call[call]

    def _in_cross_entropy(self, position: int) -> Policy | None:
        """It asks for its log-softmax in the logits' own type, and autocast lets it."""
        reader = self._reader(position)
        return Policy.PROMOTE if reader and reader.name in _NLL_LOSSES else None

    def _in_matmul(self, position: int) -> Policy | None:
        """It copies an operand that it cannot fold into a matrix, after the cast."""
        reader = self._reader(position)
        return Policy.LOWER if reader and reader.name in _PRODUCTS else None

    def _in_linear(self, position: int) -> Policy | None:
        """For an input that is not contiguous, it adds the bias after multiplying by the transposed weight."""
        graph, op = self._graph, self._graph.ops[position]
        if len(op.inputs) != 2 or min(op.inputs) < 0 or graph.buffers[op.inputs[1]].kind != "weight":
            return None
        maker = graph.ops[graph.buffers[op.inputs[0]].allocated_at]
        product = graph.calls[maker.call]
        is_linear = product.name in _PRODUCTS and product.inputs[1].strides[-2] == 1 and maker.scope == op.scope
        return Policy.LOWER if is_linear else None

    def _reader(self, position: int) -> Call | None:
        """The kernel that reads an op's result next, within the same module."""
        graph, op = self._graph, self._graph.ops[position]
        nearby = graph.ops[position + 1 : position + 1 + _REACH]
        readers = (graph.calls[each.call] for each in nearby if op.outputs[0] in each.inputs and each.scope == op.scope)
        return next((call for call in readers if call.kind != "view"), None)
