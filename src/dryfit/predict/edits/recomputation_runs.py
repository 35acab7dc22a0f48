"""Pair each forward run of a repeated block with the backward ops that differentiate it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from dryfit.predict.blocks import blocks_of
from dryfit.records.graph import Graph


class BlockRun(NamedTuple):
    path: str
    forward: range
    backward: range
    """Ops of no block may lie between its own, such as those that add to the weights' gradients."""
    backward_starts_at: int
    """Where the whole backward pass does, by when autocast has ended."""


def block_runs(graph: Graph) -> list[BlockRun]:
    """Autograd works from the latest call to the earliest, so a block that ran twice is matched in that order."""
    awaiting: defaultdict[str, list[range]] = defaultdict(list)
    runs = []
    for role, start, stretches in _passes(graph):
        for path, ops in stretches:
            if role == "forward":
                awaiting[path].append(ops)
            elif awaiting[path]:
                runs.append(BlockRun(path, awaiting[path].pop(), ops, start))
    return runs


def _passes(graph: Graph) -> Iterator[tuple[str, int, list[tuple[str, range]]]]:
    """Each forward or backward pass, with where it starts and the ops of each block in it."""
    labels = [(scope.role, block) for scope, block in zip(graph.scopes, blocks_of(graph).of_scope, strict=True)]
    stretches, stop = [], 0
    for label, ops in groupby([labels[op.scope] for op in graph.ops]):
        start, stop = stop, stop + len(list(ops))
        stretches.append((*label, range(start, stop)))
    for role, group in groupby(stretches, lambda stretch: stretch[0]):
        if role in ("forward", "backward"):
            inside = [(path, ops) for _, path, ops in group]
            in_blocks = [(path, ops) for path, ops in inside if path]
            yield role, inside[0][1].start, in_blocks if role == "forward" else _joined(in_blocks)


def _joined(stretches: list[tuple[str, range]]) -> list[tuple[str, range]]:
    joined = []
    for path, group in groupby(stretches, lambda stretch: stretch[0]):
        parts = [ops for _, ops in group]
        joined.append((path, range(parts[0].start, parts[-1].stop)))
    return joined
