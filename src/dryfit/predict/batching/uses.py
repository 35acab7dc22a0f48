"""Which ops touch each buffer."""

from dryfit.predict.columns import op_columns
from dryfit.records.graph import Graph


class Uses:
    def __init__(self, graph: Graph) -> None:
        self._ops = op_columns(graph.ops)
        self.operands = self._ops.operands
        self._lifetimes = graph.buffers

    def of(self, buffer: int) -> list[int]:
        """Positions, in order. Only the buffer's lifetime is searched, which for most is short."""
        lifetime = self._lifetimes[buffer]
        start, stop = self._ops.user.searchsorted((lifetime.allocated_at, lifetime.freed_at))
        return list(dict.fromkeys(self._ops.user[start:stop][self._ops.used[start:stop] == buffer].tolist()))
