"""How much memory a step goes through, which decides what the caches keep and what malloc gives back."""

from typing import NamedTuple

import numpy as np

from dryfit.predict.cpu_loops.loop import MMAP_THRESHOLD_BYTES
from dryfit.predict.memo import by_identity
from dryfit.records.graph import Graph


class Footprint(NamedTuple):
    live_bytes: float
    """The most that is alive at once."""
    growing_share: float
    """Of the bytes taken from malloc's heap, those that raise it from its low in the step to its high, if so many
    that it shrinks again."""


@by_identity(128)
def footprint_of(graph: Graph) -> Footprint:
    """Of the span that the job spends most ops in."""
    span = max(graph.spans, key=lambda span: span.repeats * (span.stop - span.start), default=None)
    if span is None or span.start == span.stop or not graph.buffers:
        return Footprint(0, 0)
    sizes = np.array([buffer.size_bytes for buffer in graph.buffers], np.float64)
    born = np.array([buffer.allocated_at for buffer in graph.buffers])
    freed = np.array([buffer.freed_at for buffer in graph.buffers])
    on_heap = sizes * (sizes < MMAP_THRESHOLD_BYTES)
    live, heap = (
        np.cumsum(np.bincount(born, each, span.stop)[: span.stop] - np.bincount(freed, each, span.stop)[: span.stop])
        for each in (sizes, on_heap)
    )
    taken = on_heap @ ((span.start <= born) & (born < span.stop))
    growth = np.ptp(heap[span.start :])
    # M_TRIM_THRESHOLD follows the largest block that has been freed: glibc keeps up to twice that.
    is_trimmed = growth > 2 * on_heap.max()
    return Footprint(float(live[span.start :].max()), float(is_trimmed * growth / max(taken, 1)))
