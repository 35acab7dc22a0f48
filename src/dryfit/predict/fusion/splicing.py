"""Put compiled kernels in the place of the ops that they were made from."""

from collections.abc import Sequence
from itertools import accumulate, chain, count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dryfit.predict.columns import op_columns
from dryfit.predict.fusion.compiler import compile_piece
from dryfit.predict.fusion.emission import Launch
from dryfit.predict.fusion.layout import CONVOLUTION, prefers_channels_last
from dryfit.predict.fusion.lifetimes import Lifetimes
from dryfit.predict.fusion.lifting import Step
from dryfit.predict.fusion.regions import Piece, Stretch, stretches_of
from dryfit.predict.fusion.target import Target
from dryfit.predict.rewriting import Rewriter, moved_span
from dryfit.records.graph import BufferKind, Graph, Op


class _Stencil:
    """Ops to be copied many times, with their operands in one run so that a copy takes no loop in Python."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._calls, self._scopes = [op.call for op in ops], [op.scope for op in ops]
        sides = [side for op in ops for side in (op.inputs, op.outputs)]
        self._used = list(chain.from_iterable(sides))
        edges = [0, *accumulate(map(len, sides))]
        self._sides = list(map(slice, edges, edges[1:]))

    def ops(self, scopes: Sequence[int], buffers: Sequence[int]) -> list[Op]:
        """The copy, with each scope and buffer looked up in these."""
        sides = list(map(tuple(map(buffers.__getitem__, self._used)).__getitem__, self._sides))
        return list(map(Op, self._calls, map(scopes.__getitem__, self._scopes), sides[::2], sides[1::2]))


class _Template(NamedTuple):
    """A compiled piece. Its ops name slots in place of buffers, and their origin in place of a scope."""

    passes: list[_Stencil]
    added: list[tuple[int, BufferKind]]
    """The compiler's own buffers, whose slots follow those of the recorded ones."""


def compiled_graph(graph: Graph, target: Target) -> Graph:
    stretches = stretches_of(graph)
    if not stretches:
        return graph
    pieces = list(dict.fromkeys(piece for stretch in stretches for piece in stretch.pieces))
    lifetimes = Lifetimes(graph, stretches, pieces)
    compiler = _Compiler(graph, target, lifetimes)
    channels_last = {each.pieces[0].region for each in stretches if _prefers_channels_last(graph, each, target)}
    kernels = {piece: compiler.kernels(piece, piece.region in channels_last) for piece in pieces}
    ops: list[Op] = []
    moved, reached = np.arange(len(graph.ops) + 1), 0
    for stretch in stretches:
        moved[reached : stretch.start + 1] += len(ops) - reached
        ops += graph.ops[reached : stretch.start]
        ops += chain.from_iterable(kernels[piece][stretch.backward] for piece in stretch.pieces)
        ops += (graph.ops[at] for at in stretch.accumulations)
        moved[stretch.start + 1 : stretch.stop], reached = len(ops), stretch.stop
    moved[reached:] += len(ops) - reached
    ops += graph.ops[reached:]
    spliced = tuple(ops)
    return replace(
        graph,
        calls=tuple(compiler.rewriter.calls),
        ops=spliced,
        buffers=lifetimes.buffers(spliced, moved, compiler.added),
        spans=tuple(moved_span(span, moved) for span in graph.spans),
    )


def _prefers_channels_last(graph: Graph, stretch: Stretch, target: Target) -> bool:
    wanted = {index for index, call in enumerate(graph.calls) if call.name == CONVOLUTION}
    if stretch.backward or not wanted:
        return False
    convolutions = [graph.calls[op.call] for op in graph.ops[stretch.start : stretch.stop] if op.call in wanted]
    trains = any(piece.backward for piece in stretch.pieces)
    return prefers_channels_last(convolutions, stretch.stop - stretch.start, trains, target)


class _Compiler:
    """Compiles each distinct piece once."""

    def __init__(self, graph: Graph, target: Target, lifetimes: Lifetimes) -> None:
        self._graph, self._target, self._traits = graph, target, lifetimes.traits
        self._operands = op_columns(graph.ops).operands
        self._templates: dict[object, _Template] = {}
        self.rewriter = Rewriter(graph)
        self.added: list[tuple[int, BufferKind]] = []

    def kernels(self, piece: Piece, channels_last: bool) -> list[list[Op]]:
        """Those of the forward pass, and those of the backward pass."""
        positions = piece.forward + piece.backward
        ops = [self._graph.ops[at] for at in positions]
        used = list(chain.from_iterable(map(self._operands.__getitem__, positions)))
        slot_of = dict(zip(dict.fromkeys(used), count()))
        slots, traits = tuple(map(slot_of.__getitem__, used)), tuple(map(self._traits.__getitem__, slot_of))
        key = (tuple([op.call for op in ops]), len(piece.forward), slots, traits, channels_last)
        if (template := self._templates.get(key)) is None:
            compiled = compile_piece(
                self._steps(ops, len(piece.forward), slot_of),
                list(map(Lifetimes.slot, traits)),
                self._target,
                channels_last,
            )
            template = self._templates[key] = self._template(compiled, len(slot_of))
        first_added = len(self._graph.buffers) + len(self.added)
        buffers, scopes = [*slot_of, *range(first_added, first_added + len(template.added))], [op.scope for op in ops]
        self.added += template.added
        return [each.ops(scopes, buffers) for each in template.passes]

    def _steps(self, ops: Sequence[Op], forward: int, slot_of: dict[int, int]) -> list[Step]:
        slot, calls = slot_of.__getitem__, self._graph.calls
        return [
            Step(calls[op.call], index >= forward, [*map(slot, op.inputs)], [*map(slot, op.outputs)])
            for index, op in enumerate(ops)
        ]

    def _template(self, passes: list[list[Launch]], recorded_slots: int) -> _Template:
        added: list[tuple[int, BufferKind]] = []
        for launch in chain.from_iterable(passes):
            for storage in launch.inputs + launch.outputs:
                if storage.slot is None:
                    storage.slot = recorded_slots + len(added)
                    added.append((storage.size_bytes, "activation" if storage.saved else "temporary"))
        return _Template([_Stencil(list(map(self._op, launches))) for launches in passes], added)

    def _op(self, launch: Launch) -> Op:
        inputs, outputs = (tuple(each.slot or 0 for each in side) for side in (launch.inputs, launch.outputs))
        return Op(self.rewriter.call_id(launch.call), launch.origin, inputs, outputs)
