"""Follow the batch from the model's inputs to every tensor that has it.

Sizes are never matched by value alone, so a batch of 64 is not confused with 64 channels. Knowledge also flows
backwards: labels, initial states and masks are found where they first meet the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

from dryfit.predict.batching.placement import Mark, Marks, Placement, Run, mark_of, place, runs_in, span_bytes
from dryfit.predict.batching.seeds import Seed, guesses
from dryfit.predict.batching.uses import Uses
from dryfit.predict.memo import by_identity
from dryfit.records.graph import Graph, Op, Operand, Span

_IN_MODEL = ("forward", "backward", "recompute", "evaluation")
_OF_THE_MODEL = ("weight", "gradient", "optimizer")


class Variant(NamedTuple):
    """A call, with the batch on certain axes. Ops that share a call need not share those."""

    call: int
    placement: Placement


@dataclass(frozen=True)
class Followed:
    samples: int
    """In one pass of the commonest step."""
    variants: list[Variant]
    ops: tuple[Op, ...]
    """The graph's ops, each naming a variant in place of its call."""
    markings: list[Marks]
    marking_of: list[int]
    """For each buffer."""
    through_evaluation: bool
    """The batch was followed outside the steps too."""


@by_identity(64)
def followed(graph: Graph) -> Followed | None:
    uses = Uses(graph)
    attempts = (_Follower(graph, uses).follow(seeds) for seeds in guesses(graph, uses))
    return next(filter(None, attempts), None)


class _Follower:
    """Markings and variants are numbered, so that an op like an earlier one costs one look-up."""

    def __init__(self, graph: Graph, uses: Uses) -> None:
        self._graph, self._uses = graph, uses
        self._markings: list[Marks] = [()]
        self._marking_ids: dict[Marks, int] = {(): 0}
        # The extra entry is for buffer -1, which is never marked.
        self._marking_of = [0] * (len(graph.buffers) + 1)
        self._variants: list[Variant] = []
        self._variant_ids: dict[tuple[int, ...], int] = {}
        self._variant_of: list[int] = []
        self._pending: list[int] = []

    def follow(self, seeds: list[Seed]) -> Followed | None:
        graph = self._graph
        for seed in sorted(seeds, key=lambda seed: seed.given.position):
            self._advance(seed.given.position)
            self._plant(seed)
        self._advance(len(graph.ops))
        lost = {span.activity for span in graph.spans if self._loses(span)}
        in_steps = [seed for seed in seeds if seed.batch.in_step]
        if "step" in lost or not in_steps or self._reaches_the_model():
            return None
        samples = max(in_steps, key=lambda seed: seed.given.span.repeats).batch.samples
        pairs = zip(self._variant_of, graph.ops, strict=True)
        ops = tuple([Op(variant, op.scope, op.inputs, op.outputs, op.node) for variant, op in pairs])
        return Followed(samples, self._variants, ops, self._markings, self._marking_of[:-1], not lost)

    def _plant(self, seed: Seed) -> None:
        buffer, operand = seed.given.buffer, seed.given.operand
        if operand.strides[seed.axis] and not runs_in(operand, self._markings[self._marking_of[buffer]]):
            self._discover(buffer, operand, mark_of(operand, seed.axis, Run(seed.batch, seed.batch.samples)))
            self._settle()

    def _advance(self, stop: int) -> None:
        for position in range(len(self._variant_of), stop):
            self._variant_of.append(self._visit(position))
            if self._pending:
                self._settle()

    def _settle(self) -> None:
        while self._pending:
            if (position := self._pending.pop()) < len(self._variant_of):
                self._variant_of[position] = self._visit(position)

    def _visit(self, position: int) -> int:
        call, buffers = self._graph.ops[position].call, self._uses.operands[position]
        key = (call, *map(self._marking_of.__getitem__, buffers))
        if (variant := self._variant_ids.get(key)) is None:
            variant = self._variant_ids[key] = len(self._variants)
            self._variants.append(Variant(call, place(self._graph.calls[call], [self._markings[n] for n in key[1:]])))
        for index, mark in self._variants[variant].placement.news:
            if (buffer := buffers[index]) < 0:
                continue
            if self._graph.buffers[buffer].allocated_at >= len(self._variant_of):
                self._mark(buffer, mark)
            else:
                operands = self._graph.calls[call].inputs + self._graph.calls[call].outputs
                self._discover(buffer, operands[index], mark)
        return variant

    def _mark(self, buffer: int, mark: Mark) -> bool:
        """False if a batch was known to lie there."""
        marks = self._markings[self._marking_of[buffer]]
        if marks and any(mark.extent_bytes == each.extent_bytes for each in marks):
            return False
        marks += (mark,)
        if (marking := self._marking_ids.get(marks)) is None:
            marking = self._marking_ids[marks] = len(self._markings)
            self._markings.append(marks)
        self._marking_of[buffer] = marking
        return True

    def _discover(self, buffer: int, seen: Operand, mark: Mark) -> None:
        """Mark a buffer that was made earlier, and look again at the ops that have used it."""
        made = self._as_made(buffer) or seen
        is_cut_out = span_bytes(seen) < span_bytes(made) and not runs_in(made, (mark._replace(growing_bytes=0),))
        if self._mark(buffer, mark._replace(growing_bytes=0 if is_cut_out else span_bytes(made))):
            self._pending += self._uses.of(buffer)

    def _as_made(self, buffer: int) -> Operand | None:
        op = self._graph.ops[self._graph.buffers[buffer].allocated_at]
        return dict(zip(op.outputs, self._graph.calls[op.call].outputs, strict=True)).get(buffer)

    def _loses(self, span: Span) -> bool:
        """Outside the model a script may do as it likes, such as print one sample."""
        lost = {index for index, variant in enumerate(self._variants) if variant.placement.lost}
        return bool(lost) and any(
            self._variant_of[position] in lost and self._graph.scopes[self._graph.ops[position].scope].role in _IN_MODEL
            for position in range(span.start, span.stop)
        )

    def _reaches_the_model(self) -> bool:
        pairs = zip(self._graph.buffers, self._marking_of, strict=False)
        return any(marking and buffer.kind in _OF_THE_MODEL for buffer, marking in pairs)
