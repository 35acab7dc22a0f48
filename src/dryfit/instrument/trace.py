"""The growing record of a run, which becomes a `Graph`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from dryfit.records.graph import BufferKind, Call, HostWork, Op, Scope, Sites


@dataclass(slots=True)
class Allocation:
    size_bytes: int
    allocated_at: int
    on_host: bool
    freed_at: int | None = None
    kind: BufferKind | None = None
    piled_up_bytes: int = 0
    """What it would have grown by, or gathered beside it, in the iterations that a dry run skipped."""


class Position(NamedTuple):
    """A moment in a trace, as the length of each of its lists."""

    ops: int
    host_work: int
    allocations: int
    frees: int


class Trace:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.scopes: dict[Scope, int] = {}
        self.ops: list[Op] = []
        self.allocations: list[Allocation] = []
        self.host_work: list[HostWork] = []
        self.sites = Sites()
        self.live_bytes = 0
        self._freed: list[Allocation] = []
        self._call_ids: dict[Hashable, int] = {}

    @property
    def position(self) -> Position:
        return Position(len(self.ops), len(self.host_work), len(self.allocations), len(self._freed))

    def call_id(self, call: Call) -> int:
        key = (call.name, call.inputs, call.outputs, repr(call.attributes), call.syncs)
        if key not in self._call_ids:
            self._call_ids[key] = len(self.calls)
            self.calls.append(call)
        return self._call_ids[key]

    def scope_id(self, scope: Scope) -> int:
        return self.scopes.setdefault(scope, len(self.scopes))

    def allocate(self, size_bytes: int, on_host: bool) -> int:
        """Open a buffer for the op that is about to be recorded."""
        self.allocations.append(Allocation(size_bytes, len(self.ops), on_host))
        self.live_bytes += size_bytes
        return len(self.allocations) - 1

    def free(self, buffer: int) -> None:
        allocation = self.allocations[buffer]
        allocation.freed_at = len(self.ops)
        self.live_bytes -= allocation.size_bytes
        self._freed.append(allocation)

    def resize(self, buffer: int, size_bytes: int) -> None:
        allocation = self.allocations[buffer]
        self.live_bytes += size_bytes - allocation.size_bytes
        allocation.size_bytes = size_bytes

    def rewind(self, position: Position) -> None:
        """Forget the ops since `position`. What they allocated or freed now happened at that moment."""
        del self.ops[position.ops :], self.host_work[position.host_work :]
        for allocation in self.allocations[position.allocations :]:
            allocation.allocated_at = position.ops
        for allocation in self._freed[position.frees :]:
            allocation.freed_at = position.ops

    def signature(self, start: Position, stop: Position) -> int:
        """Equal for two stretches that ran the same kernels. Views differ by where in the data they look."""
        calls = self.calls
        return hash(tuple([op.call for op in self.ops[start.ops : stop.ops] if calls[op.call].kind != "view"]))
