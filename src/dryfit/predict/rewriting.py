"""Make a graph from another by replacing some of its ops. Lifetimes, spans and host work follow."""

from collections.abc import Sequence
from itertools import accumulate, chain

from msgspec.structs import replace

from dryfit.records.graph import Buffer, BufferKind, Call, Graph, Op, Scope, Span


class Rewriter:
    """Every position counts the ops of the old graph. Numbers of calls, scopes and buffers never change."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls = list(graph.calls)
        self.buffers = list(graph.buffers)
        """Replace an entry to change its size, kind or lifetime."""
        self._scopes = list(graph.scopes)
        self._scope_ids = {scope: index for index, scope in enumerate(graph.scopes)}
        self._call_ids: dict[object, int] = {}
        self._replacements: dict[int, Sequence[Op]] = {}
        self._kept_until: dict[int, int] = {}

    def call_id(self, call: Call) -> int:
        key = (call.name, call.inputs, call.outputs, repr(call.attributes), call.kind, call.syncs)
        if key not in self._call_ids:
            self._call_ids[key] = len(self.calls)
            self.calls.append(call)
        return self._call_ids[key]

    def scope_id(self, scope: Scope) -> int:
        if scope not in self._scope_ids:
            self._scope_ids[scope] = len(self._scopes)
            self._scopes.append(scope)
        return self._scope_ids[scope]

    def new_buffer(self, size_bytes: int, kind: BufferKind = "temporary", kept_until: int = 0) -> int:
        """It lives from the first replacement that names it to the last, or to ``kept_until`` if that is later."""
        self._kept_until[len(self.buffers)] = kept_until
        self.buffers.append(Buffer(size_bytes, 0, 0, kind))
        return len(self.buffers) - 1

    def replace_op(self, position: int, ops: Sequence[Op]) -> None:
        self._replacements[position] = ops

    def finish(self) -> Graph:
        groups = [self._replacements.get(position, (op,)) for position, op in enumerate(self.graph.ops)]
        moved = [0, *accumulate(map(len, groups))]
        buffers = [
            Buffer(each.size_bytes, moved[each.allocated_at], moved[each.freed_at], each.kind, each.on_host)
            for each in self.buffers
        ]
        for index, (first, last) in self._uses_of_new_buffers(moved).items():
            freed_at = max(last + 1, moved[self._kept_until[index]])
            buffers[index] = replace(buffers[index], allocated_at=first, freed_at=freed_at)
        return replace(
            self.graph,
            calls=tuple(self.calls),
            scopes=tuple(self._scopes),
            ops=tuple(chain.from_iterable(groups)),
            buffers=tuple(buffers),
            spans=tuple(_moved_span(span, moved) for span in self.graph.spans),
        )

    def _uses_of_new_buffers(self, moved: list[int]) -> dict[int, list[int]]:
        uses: dict[int, list[int]] = {}
        oldest_new = len(self.graph.buffers)
        for position in sorted(self._replacements):
            for at, op in enumerate(self._replacements[position], moved[position]):
                for index in op.inputs + op.outputs:
                    if index >= oldest_new:
                        uses.setdefault(index, [at, at])[1] = at
        return uses


def _moved_span(span: Span, moved: list[int]) -> Span:
    last = len(moved) - 1
    host_work = tuple(replace(work, before_op=moved[min(work.before_op, last)]) for work in span.host_work)
    return replace(span, start=moved[span.start], stop=moved[span.stop], host_work=host_work)
