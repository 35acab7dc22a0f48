"""Attention that has no fused kernel in float32, but has one in half precision.

Before torch 2.14 that is so of grouped queries. In float32 they run as the plain operators of
``_scaled_dot_product_attention_math`` (aten/src/ATen/native/transformers/attention.cpp).
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.edits.layout_strides import contiguous_strides
from dryfit.predict.edits.precision_rules import MOST_FLASH_HEAD_SIZE
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import Graph, Operand

_KERNEL = "aten._scaled_dot_product_efficient_attention"
# More ops than either half of the composite ever has.
_REACH = 40


class Unfused(NamedTuple):
    positions: range
    """From the scaling of the queries to the view of the result."""
    softmax: int
    query: Tensor
    key: Tensor
    value: Tensor
    is_causal: bool
    has_mask: bool
    dropout: float

    @property
    def suits_flash(self) -> bool:
        query, key, value = (each.operand.shape for each in (self.query, self.key, self.value))
        if self.has_mask or not len(query) == len(key) == len(value) == 4:
            return False
        is_ragged = self.is_causal and query[2] != key[2]
        return query[1] != key[1] and query[3] == value[3] <= MOST_FLASH_HEAD_SIZE and not is_ragged


def unfused_attention(graph: Graph) -> Iterator[Unfused]:
    softmaxes = {index for index, call in enumerate(graph.calls) if call.name == "aten._safe_softmax"}
    for position, op in enumerate(graph.ops if softmaxes else ()):
        if op.call in softmaxes and (found := _around(graph, position)):
            yield found


def _around(graph: Graph, softmax: int) -> Unfused | None:
    def name(position: int) -> str:
        return graph.calls[graph.ops[position].call].name

    before = range(softmax, max(softmax - _REACH, -1), -1)
    after = range(softmax, min(softmax + _REACH, len(graph.ops) - 1))
    scalings = [position for position in before if name(position) == "aten.mul"][:2]
    mixing = next((position for position in after if name(position) == "aten.bmm"), None)
    if len(scalings) < 2 or mixing is None:
        return None
    start = scalings[1]
    calls = {name(position): graph.calls[graph.ops[position].call] for position in range(start, mixing)}
    query, key, value = (_origin(graph, start, *each) for each in ((start, 0), (scalings[0], 0), (mixing, 1)))
    dropout = calls["aten.native_dropout"].attributes["p"] if "aten.native_dropout" in calls else 0.0
    is_causal = "aten.tril" in calls
    has_mask = not is_causal and not {"aten.add", "aten.add_"}.isdisjoint(calls)
    return Unfused(range(start, mixing + 2), softmax, query, key, value, is_causal, has_mask, dropout)


def _origin(graph: Graph, start: int, position: int, index: int) -> Tensor:
    """An op's input as it was at ``start``, before the views and copies that led to it."""
    op = graph.ops[position]
    tensor = Tensor(op.inputs[index], graph.calls[op.call].inputs[index])
    for earlier in reversed(graph.ops[start:position]):
        call = graph.calls[earlier.call]
        if earlier.outputs == (tensor.buffer,) and call.outputs[0] == replace(tensor.operand, name=""):
            tensor = Tensor(earlier.inputs[0], call.inputs[0])
    return tensor


def with_fused_attention(graph: Graph) -> Graph:
    """Still in float32, as the efficient kernel, which autocast then turns into flash attention."""
    fusable = [each for each in unfused_attention(graph) if each.suits_flash]
    if not fusable:
        return graph
    fuser = _Fuser(graph)
    for attention in fusable:
        fuser.fuse(attention)
    return fuser.rewriter.finish()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.rewriter = graph, Rewriter(graph)
        self._backward_softmaxes = {
            op.inputs[1]: position
            for position, op in enumerate(graph.ops)
            if graph.calls[op.call].name == "aten._softmax_backward_data"
        }

    def fuse(self, attention: Unfused) -> None:
        graph, last = self._graph, self._graph.ops[attention.positions[-1]]
        backward = self._backward_positions(attention)
        settings = {"dropout_p": attention.dropout, "is_causal": attention.is_causal}
        given = [getattr(attention, name).passed_as(name) for name in ("query", "key", "value")]
        result = Tensor(last.outputs[0], graph.calls[last.call].outputs[0])
        rows = result.operand.shape[:3]
        statistics = Operand("", rows, contiguous_strides(rows), "float32", 4)
        logsumexp = Tensor(self.rewriter.new_buffer(statistics.distinct_bytes, "activation"), statistics)
        self._replace(attention.positions, _KERNEL, given, [result, logsumexp], settings)
        if not backward:
            return
        first = graph.ops[backward.start]
        incoming = Tensor(first.inputs[0], graph.calls[first.call].inputs[0]).passed_as("grad_out_")
        saved = [*given, result.passed_as("out")]
        gradients = self._results(backward)[::-1]
        inputs = [incoming, *saved, logsumexp.passed_as("logsumexp")]
        self._replace(backward, f"{_KERNEL}_backward", inputs, gradients, settings)
        for buffer, _ in saved:
            self.rewriter.buffers[buffer] = replace(self.rewriter.buffers[buffer], kind="activation")

    def _backward_positions(self, attention: Unfused) -> range:
        """Found through the saved probabilities, since a recomputation's own nodes never run."""
        ops = self._graph.ops
        middle = self._backward_softmaxes.get(ops[attention.softmax].outputs[0])
        if middle is None:
            return range(0)
        shift = ops[middle].node + ops[attention.softmax].node
        nodes = range(shift - ops[attention.positions[-1]].node, shift - ops[attention.positions[0]].node + 1)
        nearby = range(max(middle - _REACH, 0), min(middle + _REACH, len(ops)))
        found = [position for position in nearby if ops[position].node in nodes]
        return range(found[0], found[-1] + 1)

    def _results(self, positions: range) -> list[Tensor]:
        """What these ops make for later ones, each as it was last seen."""
        graph, found = self._graph, dict[int, Tensor]()
        for op in graph.ops[positions.start : positions.stop]:
            found |= {each.buffer: each for each in map(Tensor, op.outputs, graph.calls[op.call].outputs)}
        lives = ((graph.buffers[index], each) for index, each in found.items())
        return [each for life, each in lives if life.allocated_at in positions and life.freed_at > positions.stop]

    def _replace(
        self, positions: range, name: str, inputs: list[Tensor], outputs: list[Tensor], settings: dict[str, float]
    ) -> None:
        """One op takes the place of the last. All that the others made is gone, but for its outputs."""
        graph, rewriter, last = self._graph, self.rewriter, positions[-1]
        for position in positions:
            rewriter.replace_op(position, ())
            for index in graph.ops[position].outputs:
                if graph.buffers[index].allocated_at == position and all(index != each.buffer for each in outputs):
                    rewriter.drop_buffer(index)
        for index, _ in inputs:
            rewriter.keep_buffer(index, last + 1)
        node = graph.ops[last].node if graph.ops[last].node >= 0 else graph.ops[positions.start].node
        op = rewriter.new_op(name, graph.ops[last].scope, inputs, outputs, "kernel", False, **settings)
        rewriter.replace_op(last, [replace(op, node=node)])
