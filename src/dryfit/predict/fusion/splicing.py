"""Put compiled kernels in the place of the ops that they were made from."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dryfit.predict.fusion.compiler import compile_piece
from dryfit.predict.fusion.emission import Launch
from dryfit.predict.fusion.layout import CONVOLUTION, prefers_channels_last
from dryfit.predict.fusion.lifetimes import Integers, Lifetimes
from dryfit.predict.fusion.lifting import Step
from dryfit.predict.fusion.regions import Piece, Stretch, stretches_of
from dryfit.predict.fusion.target import Target
from dryfit.predict.rewriting import Rewriter
from dryfit.records.graph import BufferKind, Graph, Op, Span


class _Template(NamedTuple):
    """A compiled piece. Its ops name slots in place of buffers, and their origin in place of a scope."""

    passes: list[list[Op]]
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
    return replace(
        graph,
        calls=tuple(compiler.rewriter.calls),
        ops=tuple(ops),
        buffers=lifetimes.buffers(ops, moved, compiler.added),
        spans=tuple(_moved_span(span, moved) for span in graph.spans),
    )


def _moved_span(span: Span, moved: Integers) -> Span:
    host_work = tuple(replace(work, before_op=int(moved[work.before_op])) for work in span.host_work)
    return replace(span, start=int(moved[span.start]), stop=int(moved[span.stop]), host_work=host_work)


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
        self._templates: dict[object, _Template] = {}
        self.rewriter = Rewriter(graph)
        self.added: list[tuple[int, BufferKind]] = []

    def kernels(self, piece: Piece, channels_last: bool) -> list[list[Op]]:
        """Those of the forward pass, and those of the backward pass."""
        ops = [self._graph.ops[at] for at in piece.forward + piece.backward]
        slot_of: dict[int, int] = {}
        slots = tuple([slot_of.setdefault(each, len(slot_of)) for op in ops for each in op.inputs + op.outputs])
        traits = tuple([self._traits[buffer] for buffer in slot_of])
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
        buffer = [*slot_of, *range(first_added, first_added + len(template.added))].__getitem__
        self.added += template.added
        return [
            [Op(op.call, ops[op.scope].scope, (*map(buffer, op.inputs),), (*map(buffer, op.outputs),)) for op in each]
            for each in template.passes
        ]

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
        return _Template([list(map(self._op, launches)) for launches in passes], added)

    def _op(self, launch: Launch) -> Op:
        inputs, outputs = (tuple(each.slot or 0 for each in side) for side in (launch.inputs, launch.outputs))
        return Op(self.rewriter.call_id(launch.call), launch.origin, inputs, outputs)
