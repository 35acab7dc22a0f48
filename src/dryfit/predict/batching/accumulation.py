"""Run each forward and backward pass several times over, adding up the gradients."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.rewriting import Rewriter
from dryfit.records.graph import Buffer, Call, Graph, Op, Span


class _Round(NamedTuple):
    """``ops[start:stop]`` take one batch forward and backward. Its copy goes in front, at ``copy_at``."""

    start: int
    stop: int
    copy_at: int

    @property
    def shift(self) -> int:
        """How far its own ops move."""
        return self.copy_at + self.stop - 2 * self.start


def accumulating(graph: Graph, parts: int) -> Graph:
    """Each round is recorded twice: the first makes the gradients, and the second stands for all that add to them."""
    doubling = _Doubling(graph, list(_rounds(graph)))
    rewriter = Rewriter(doubling.graph(parts))
    for position in doubling.remade_gradients:
        rewriter.replace_op(position, _adding(rewriter, rewriter.graph.ops[position]))
    return rewriter.finish()


def _rounds(graph: Graph) -> Iterator[_Round]:
    """A round opens with its span, which fetches the batch, unless an update or another round comes between."""
    span_starts = [span.start for span in graph.spans]
    earliest = copied = 0
    opened: int | None = None
    closed: int | None = None
    for role, first, last in (*_stretches(graph), ("optimizer", 0, 0)):
        if role in ("forward", "optimizer") and opened is not None and closed is not None:
            yield _Round(opened, closed, opened + copied)
            earliest, copied, opened, closed = closed, copied + closed - opened, None, None
        if role == "optimizer":
            earliest, opened = last, None
        elif role == "forward" and opened is None:
            opened = max(earliest, span_starts[bisect_right(span_starts, first) - 1])
        elif role == "backward" and opened is not None:
            closed = last


def _stretches(graph: Graph) -> Iterator[tuple[str, int, int]]:
    """Of the steps' ops, by role."""
    roles = [scope.role for scope in graph.scopes]
    for span in graph.spans:
        position = span.start
        for role, ops in groupby([roles[op.scope] for op in graph.ops[span.start : span.stop]]):
            first, position = position, position + len(list(ops))
            if span.activity == "step":
                yield role, first, position


class _Doubling:
    def __init__(self, graph: Graph, rounds: list[_Round]) -> None:
        self._graph, self._rounds = graph, rounds
        self._round_at: list[_Round | None] = [None] * (len(graph.ops) + 1)
        self._moved = list(range(len(graph.ops) + 1))
        for each in rounds:
            self._round_at[each.start : each.stop] = [each] * (each.stop - each.start)
            self._moved[each.start :] = range(each.start + each.shift, len(graph.ops) + 1 + each.shift)
        self._twins: list[Buffer] = []
        self._twin_of: dict[int, int] = {}
        self._held_for: dict[tuple[int, str], int] = {}
        self.remade_gradients: set[int] = set()
        """Where the second of a pair makes a gradient that now exists already."""

    def graph(self, parts: int) -> Graph:
        old = self._graph
        read = {each: {index for op in old.ops[each.start : each.stop] for index in op.inputs} for each in self._rounds}
        buffers = [self._buffer(index, each, read) for index, each in enumerate(old.buffers)]
        inputs = [replace(each, buffer=self._twin_of.get(each.buffer, each.buffer)) for each in old.model_inputs]
        return replace(
            old,
            ops=tuple(self._ops()),
            buffers=(*buffers, *self._twins),
            spans=tuple(sorted(self._spans(parts), key=lambda span: span.start)),
            model_inputs=(*inputs, *old.model_inputs),
        )

    def _buffer(self, index: int, buffer: Buffer, read: dict[_Round, set[int]]) -> Buffer:
        born, dies = self._round_at[buffer.allocated_at], self._round_at[buffer.freed_at]
        allocated_at, freed_at = self._moved[buffer.allocated_at], self._moved[buffer.freed_at]
        # What is left of the batch before is let go of in the copy.
        if dies and dies is not born and index not in read[dies]:
            freed_at -= dies.stop - dies.start
        if born and buffer.kind == "gradient" and buffer.freed_at > born.stop:
            self.remade_gradients.add(allocated_at)
            allocated_at -= born.stop - born.start
        elif born:
            self._add_twin(index, buffer, born)
        return Buffer(buffer.size_bytes, allocated_at, freed_at, buffer.kind, buffer.on_host)

    def _add_twin(self, index: int, buffer: Buffer, born: _Round) -> None:
        lives_to = buffer.freed_at if buffer.freed_at <= born.stop else born.stop + self._overlap(buffer, born)
        shift = born.copy_at - born.start
        self._twin_of[index] = len(self._graph.buffers) + len(self._twins)
        self._twins.append(
            Buffer(buffer.size_bytes, buffer.allocated_at + shift, lives_to + shift, buffer.kind, buffer.on_host)
        )

    def _overlap(self, buffer: Buffer, born: _Round) -> int:
        """For how many ops of the next round a variable such as ``logits`` keeps its old value alive."""
        maker = self._graph.ops[buffer.allocated_at]
        variable = maker.scope, self._graph.calls[maker.call].name
        if buffer.freed_at < len(self._graph.ops):
            dies = self._round_at[buffer.freed_at]
            self._held_for[variable] = buffer.freed_at - dies.start if dies else 0
        return min(self._held_for.get(variable, buffer.allocated_at + 1 - born.start), born.stop - born.start)

    def _ops(self) -> list[Op]:
        ops = list(self._graph.ops)
        # The copy has autograd nodes of its own.
        nodes = {op.node for op in ops}
        last = max(map(abs, nodes), default=0)
        node_of = {node: node and node + (last if node > 0 else -last) for node in nodes}
        for each in self._rounds:
            twins = [*range(len(self._graph.buffers)), -1]
            for index, twin in self._twin_of.items():
                if self._round_at[self._graph.buffers[index].allocated_at] is each:
                    twins[index] = twin
            twin_of = twins.__getitem__
            ops[each.copy_at : each.copy_at] = [
                Op(op.call, op.scope, tuple(map(twin_of, op.inputs)), tuple(map(twin_of, op.outputs)), node_of[op.node])
                for op in self._graph.ops[each.start : each.stop]
            ]
        return ops

    def _spans(self, parts: int) -> Iterator[Span]:
        """Host work is not repeated: a step still loads and prepares the same samples."""
        cuts = sorted({position for each in self._rounds for position in (each.start, each.stop)})
        for span in (piece for whole in self._graph.spans for piece in _cut(whole, cuts)):
            shift, within = self._moved[span.start] - span.start, self._round_at[span.start]
            if within:
                repeats = span.repeats * (parts - 1) * (span.activity == "step")
                yield Span(span.start + shift, span.stop + shift, span.activity, repeats)
                shift = within.copy_at - within.start
            host_work = tuple(replace(work, before_op=work.before_op + shift) for work in span.host_work)
            yield replace(span, start=span.start + shift, stop=span.stop + shift, host_work=host_work)


def _cut(span: Span, cuts: list[int]) -> Iterator[Span]:
    inner = [cut for cut in cuts if span.start < cut < span.stop]
    for index, (start, stop) in enumerate(zip([span.start, *inner], [*inner, span.stop], strict=True)):
        host_work = tuple(work for work in span.host_work if bisect_right(inner, work.before_op) == index)
        yield replace(span, start=start, stop=stop, host_work=host_work)


def _adding(rewriter: Rewriter, op: Op) -> list[Op]:
    """The op writes its gradients to temporaries, each of which is then added to the one that exists."""
    outputs, additions = list(op.outputs), []
    for at, (index, operand) in enumerate(zip(op.outputs, rewriter.calls[op.call].outputs, strict=True)):
        if index >= 0 and rewriter.buffers[index].kind == "gradient":
            outputs[at] = rewriter.new_buffer(rewriter.buffers[index].size_bytes)
            inputs = replace(operand, name="self", written=True), replace(operand, name="other")
            call = rewriter.call_id(Call("aten.add_", inputs, (operand,), {"alpha": 1}, "pointwise"))
            scope = rewriter.scope_id(replace(rewriter.graph.scopes[op.scope], module="", compiled=False))
            additions.append(Op(call, scope, (index, outputs[at]), (index,)))
    return [replace(op, outputs=tuple(outputs)), *additions]
