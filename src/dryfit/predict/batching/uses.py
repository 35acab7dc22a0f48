"""Which ops touch each buffer."""

from itertools import chain

import numpy as np

from dryfit.records.graph import Graph


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.operands = [op.inputs + op.outputs for op in graph.ops]
        """The buffers of each op."""
        self._buffers = np.fromiter(chain.from_iterable(self.operands), np.int32)
        self._ends = np.cumsum(list(map(len, self.operands)), dtype=np.intp)
        self._starts: list[int] = [0, *self._ends.tolist()]
        self._lifetimes = graph.buffers

    def of(self, buffer: int) -> list[int]:
        """Positions, in order. Only the buffer's lifetime is searched, which for most is short."""
        lifetime = self._lifetimes[buffer]
        start, stop = self._starts[lifetime.allocated_at], self._starts[lifetime.freed_at]
        found = start + np.flatnonzero(self._buffers[start:stop] == buffer)
        return list(dict.fromkeys(np.searchsorted(self._ends, found, side="right").tolist()))
