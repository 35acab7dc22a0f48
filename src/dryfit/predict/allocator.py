"""A replay of torch's CUDA caching allocator, on one stream.

The sizes are those of c10/core/AllocatorConfig.h, and the rules those of c10/cuda/CUDACachingAllocator.cpp.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterable

import numpy as np
from numpy.typing import NDArray

from dryfit.records.workload import AllocatorSettings

MIN_BLOCK_BYTES = 512
SMALL_BYTES = 1 << 20
_SMALL_SEGMENT_BYTES = 2 << 20
_OWN_SEGMENT_FROM_BYTES = 10 << 20
_SEGMENT_STEP_BYTES = 2 << 20

# What an event gives in place of a size.
FREE, EMPTY_THE_CACHE = 0, -1

# A free block is one integer, its size above its address, so that a sorted list of them is in best-fit order.
_ADDRESS_BITS = 72
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1

Block = tuple[int, int]
"""Its start and its end."""


def rounded(sizes: NDArray[np.int64], divisions: tuple[int, ...] = ()) -> NDArray[np.int64]:
    """Up to whole blocks, or to one of ``divisions`` steps between two powers of two."""
    step = np.full_like(sizes, MIN_BLOCK_BYTES)
    if divisions:
        power = np.frexp(np.maximum(sizes, 1))[1].astype(np.int64) - 1
        steps = np.array(divisions)[np.clip(power - 20, 0, len(divisions) - 1)]
        step = np.where(steps > 1, np.maximum((1 << power) // np.maximum(steps, 1), step), step)
    return -(-sizes // step) * step


def new_pool(settings: AllocatorSettings, *, small: bool, limit_bytes: float = math.inf) -> "Pool":
    return (ExpandablePool if settings.expandable_segments else Pool)(settings, small, limit_bytes)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Pool:
    """The cached segments of small or of large blocks.

    When a new segment would pass ``limit_bytes``, cached ones are first given back, as on running out of memory. If
    that is not enough the pool grows all the same, so its peak says how much it needed.
    """

    def __init__(self, settings: AllocatorSettings, small: bool, limit_bytes: float) -> None:
        self.peak_bytes = 0
        self.met_the_limit = False
        self.blocks: dict[int, Block] = {}
        """What each request was given, which may be more than it asked for."""
        self._limit_bytes = limit_bytes
        self._shared_bytes = _SMALL_SEGMENT_BYTES if small else settings.large_segment_size_mb << 20
        self._always_splits = small or settings.expandable_segments
        self._oversize_bytes = settings.max_split_size_mb << 20 if settings.max_split_size_mb else math.inf
        self._oversize_slack_bytes = (settings.max_non_split_rounding_mb or settings.large_segment_size_mb) << 20
        self._reserved_bytes = 0
        self._next_address = 0
        self._segments: dict[int, int] = {}
        self._free: list[int] = []
        self._free_end_of: dict[int, int] = {}
        self._free_start_of: dict[int, int] = {}
        self._best_fit: Callable[[list[int], int], int] = bisect_left

    def replay(self, events: Iterable[tuple[int, int]], optional: Container[int] = ()) -> "Pool":
        """Each event is a request's number and its size. ``optional`` ones go without if there is no room."""
        # Planning spends more time in this loop than anywhere else, so the common path makes few calls.
        blocks, free, end_of, start_of = self.blocks, self._free, self._free_end_of, self._free_start_of
        best_fit, release, limits_splits = self._best_fit, self._release, self._oversize_bytes < math.inf
        least_rest_bytes = MIN_BLOCK_BYTES if self._always_splits else SMALL_BYTES + 1
        unsplit_from_bytes = math.inf if self._always_splits else self._oversize_bytes
        for request, size in events:
            if size <= 0:
                if size == EMPTY_THE_CACHE:
                    self._empty()
                elif request in blocks:
                    release(blocks[request])
                continue
            position = best_fit(free, size << _ADDRESS_BITS)
            if position < len(free) and (not limits_splits or self._may_take(free[position] >> _ADDRESS_BITS, size)):
                start = free.pop(position) & _ADDRESS_MASK
                end = end_of.pop(start)
                del start_of[end]
            elif fresh := self._fresh(size, request in optional):
                start, end = fresh
            else:
                continue
            if end - (cut := start + size) >= least_rest_bytes and size < unsplit_from_bytes:
                insort(free, (end - cut) << _ADDRESS_BITS | cut)
                end_of[cut], start_of[end], end = end, cut, cut
            blocks[request] = start, end
        return self

    def _may_take(self, block_bytes: int, size: int) -> bool:
        """An oversize block is kept for a request of about its size."""
        return (
            block_bytes < self._oversize_bytes
            or self._oversize_bytes <= size > block_bytes - self._oversize_slack_bytes
        )

    def _release(self, block: Block) -> None:
        """It merges with any free neighbours."""
        (start, end), free, end_of, start_of = block, self._free, self._free_end_of, self._free_start_of
        if start in start_of:
            before = start_of.pop(start)
            del free[bisect_left(free, (start - before) << _ADDRESS_BITS | before)]
            start = before
        if end in end_of:
            after = end_of.pop(end)
            del free[bisect_left(free, (after - end) << _ADDRESS_BITS | end)]
            end = after
        insort(free, (end - start) << _ADDRESS_BITS | start)
        end_of[start], start_of[end] = end, start

    def _take(self, start: int, end: int) -> Block:
        del self._free[bisect_left(self._free, (end - start) << _ADDRESS_BITS | start)]
        del self._free_end_of[start], self._free_start_of[end]
        return start, end

    def _fresh(self, size: int, optional: bool) -> Block | None:
        if not self._has_room(size):
            self.met_the_limit = True
            self._give_back_oversize(size)
            if not self._has_room(size):
                self._empty()
            if optional and not self._has_room(size):
                return None
        self._reserved_bytes += self._growth_bytes(size)
        self.peak_bytes = max(self.peak_bytes, self._reserved_bytes)
        return self._grow(size)

    def _has_room(self, size: int) -> bool:
        return self._reserved_bytes + self._growth_bytes(size) <= self._limit_bytes

    def _growth_bytes(self, size: int) -> int:
        return self._shared_bytes if size < _OWN_SEGMENT_FROM_BYTES else _round_up(size, _SEGMENT_STEP_BYTES)

    def _grow(self, size: int) -> Block:
        start, end = self._next_address, self._next_address + self._growth_bytes(size)
        # The gap keeps blocks of different segments from merging.
        self._next_address = end + MIN_BLOCK_BYTES
        self._segments[start] = end
        return start, end

    def _empty(self) -> None:
        for segment in self._free_segments():
            self._give_back(*segment)

    def _give_back_oversize(self, size: int) -> None:
        """The smallest that is enough, or else the largest ones until they are."""
        wanted_bytes = max(size, self._oversize_bytes)
        oversize = sorted((end - at, at) for at, end in self._free_segments() if end - at >= self._oversize_bytes)
        for length, start in [each for each in oversize if each[0] >= wanted_bytes][:1] or reversed(oversize):
            if wanted_bytes > 0:
                self._give_back(start, start + length)
                wanted_bytes -= length

    def _free_segments(self) -> set[Block]:
        return self._free_end_of.items() & self._segments.items()

    def _give_back(self, start: int, end: int) -> None:
        self._take(start, end)
        del self._segments[start]
        self._reserved_bytes -= end - start


class ExpandablePool(Pool):
    """One range of addresses, in which pages are mapped as they are needed. Any free page can be given back."""

    def __init__(self, settings: AllocatorSettings, small: bool, limit_bytes: float) -> None:
        super().__init__(settings, small, limit_bytes)
        self._unmapped = {0: _ADDRESS_MASK}
        self._best_fit = self._best_fit_by_reach

    def _best_fit_by_reach(self, free: list[int], least: int) -> int:
        """A block that could grow counts as the size that it could reach, and so is kept for last."""
        position = bisect_left(free, least)
        while position + 1 < len(free) and self._reach(position + 1) < self._reach(position):
            position += 1
        return position

    def _reach(self, position: int) -> int:
        start = self._free[position] & _ADDRESS_MASK
        end = self._free_end_of[start]
        return self._unmapped.get(end, end) - start

    def _growth_bytes(self, size: int) -> int:
        return sum(end - start for start, end in self._lowest_room(size)[1])

    def _grow(self, size: int) -> Block:
        first, pages = self._lowest_room(size)
        for start, end in pages:
            if (unmapped_end := self._unmapped.pop(start)) > end:
                self._unmapped[end] = unmapped_end
            self._release((start, end))
        return self._take(first, self._free_end_of[first])

    def _lowest_room(self, size: int) -> tuple[int, list[Block]]:
        """The first run of free and unmapped addresses that is long enough, and what must be mapped in it."""
        for unmapped in sorted(self._unmapped):
            first, at, pages = self._free_start_of.get(unmapped, unmapped), unmapped, []
            while at < first + size and at in self._unmapped:
                end = min(self._unmapped[at], _round_up(first + size, self._shared_bytes))
                pages.append((at, end))
                at = self._free_end_of.get(end, end)
            if at >= first + size:
                break
        return first, pages

    def _empty(self) -> None:
        page = self._shared_bytes
        for start, end in list(self._free_end_of.items()):
            if (first := _round_up(start, page)) < (last := end // page * page):
                self._take(start, end)
                for rest in ((start, first), (last, end)):
                    if rest[0] < rest[1]:
                        self._release(rest)
                self._unmapped[first] = last
                self._reserved_bytes -= last - first
        for start in sorted(self._unmapped, reverse=True):
            if self._unmapped[start] in self._unmapped:
                self._unmapped[start] = self._unmapped.pop(self._unmapped[start])
