"""CUDA graphs replay fixed addresses, so their pool stays taken while eager code, such as the optimizer, runs."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from dryfit.predict.columns import op_columns
from dryfit.records.graph import Buffer, Graph


def with_idle_pools(graph: Graph) -> Graph:
    """Between replays, blocks like those of the pool's fullest moment stand for the part that holds no tensor."""
    replayed = np.append(op_columns(graph.ops).of_scopes(scope.replayed for scope in graph.scopes), False)
    pool = [each for each in graph.buffers if replayed[each.allocated_at] and each.kind not in ("weight", "input")]
    if not pool:
        return graph
    changes = np.zeros(len(replayed), np.int64)
    for buffer in pool:
        changes[buffer.allocated_at] += buffer.size_bytes
        changes[buffer.freed_at] -= buffer.size_bytes
    live = changes.cumsum()
    fullest = int(live.argmax())
    blocks = sorted((each.size_bytes for each in pool if each.allocated_at <= fullest < each.freed_at), reverse=True)
    stops, starts = (np.flatnonzero(np.diff(replayed.astype(np.int8)) == sign) + 1 for sign in (-1, 1))
    idle = []
    for start in stops.tolist():
        stop = int(min(starts[starts > start], default=len(graph.ops)))
        spare_bytes = int(live[: start + 1].max() - live[start])
        idle += [Buffer(size, start, stop) for size in _filling(blocks, spare_bytes) if start < stop]
    return replace(graph, buffers=(*graph.buffers, *idle))


def _filling(blocks: list[int], spare_bytes: int) -> Iterator[int]:
    for size in blocks:
        if spare_bytes > 0:
            yield min(size, spare_bytes)
        spare_bytes -= size
