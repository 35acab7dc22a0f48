"""How much memory a step goes through, which decides what the caches keep and what malloc gives back."""

import math
from typing import NamedTuple

import numpy as np

from dryfit.predict.columns import buffer_columns
from dryfit.predict.cpu_loops.loop import MMAP_THRESHOLD_BYTES
from dryfit.predict.memo import by_identity
from dryfit.records.graph import Graph

# Importing torch has freed blocks of about this size already.
_LARGEST_AT_START_BYTES = 2 << 20


class Footprint(NamedTuple):
    live_bytes: float
    """The most that is alive at once."""
    loose_share: float
    """Of the bytes that a step takes from malloc's heap, those that malloc may have given back since the last."""


@by_identity(128)
def footprint_of(graph: Graph) -> Footprint:
    """Of the span that the job spends most ops in."""
    span = max(graph.spans, key=lambda span: span.repeats * (span.stop - span.start), default=None)
    if span is None or span.start == span.stop or not graph.buffers:
        return Footprint(0, 0)
    buffers = buffer_columns(graph.buffers)
    sizes, born, freed = buffers.size_bytes, buffers.allocated_at, buffers.freed_at
    on_heap = np.where(sizes < MMAP_THRESHOLD_BYTES, sizes, 0.0)
    live, heap = (
        np.cumsum(np.bincount(born, each, span.stop)[: span.stop] - np.bincount(freed, each, span.stop)[: span.stop])
        for each in (sizes, on_heap)
    )
    taken = on_heap[(span.start <= born) & (born < span.stop)].sum()
    growth = np.ptp(heap[span.start :])
    return Footprint(float(live[span.start :].max()), _loose_bytes(growth, on_heap.max()) / max(taken, 1))


def _loose_bytes(growth_bytes: float, largest_bytes: float) -> float:
    """glibc gives back the free top of its heap once that is twice the largest block that it has seen freed.

    Small blocks that outlive a step pin most of the heap down, so what goes lies between that and all its growth.
    """
    threshold_bytes = 2 * max(largest_bytes, _LARGEST_AT_START_BYTES)
    return math.sqrt(growth_bytes * threshold_bytes) if growth_bytes > threshold_bytes else 0.0
