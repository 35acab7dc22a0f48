import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.predict.allocator import EMPTY_THE_CACHE, FREE, new_pool, rounded
from dryfit.records.workload import AllocatorSettings

MIB = 1 << 20
CACHED = "cached"


def peak_mib(events, limit_mib=math.inf, **options):
    pool = new_pool(AllocatorSettings(**options), small=False, limit_bytes=limit_mib * MIB)
    return pool.replay([(request, size * MIB if size > 0 else size) for request, size in events]).peak_bytes / MIB


def plain_replay(events, small, oversize):
    """The allocator's rules on plain lists: a segment is a list of [size, owner]."""
    segments, peak = [], 0
    for request, size in events:
        if size > 0:
            free = [(b[0], s, i) for s, blocks in enumerate(segments) for i, b in enumerate(blocks) if b[1] == CACHED]
            best = min((entry for entry in free if entry[0] >= size), default=None)
            if not best or size < oversize <= best[0] or (size >= oversize and best[0] >= size + 20 * MIB):
                new = 2 * MIB if small else 20 * MIB if size < 10 * MIB else math.ceil(size / (2 * MIB)) * 2 * MIB
                segments.append([[new, CACHED]])
                best = new, len(segments) - 1, 0
            found, segment, index = best
            splits = found - size >= 512 if small else found - size > MIB and size < oversize
            taken = [[size, request], [found - size, CACHED]] if splits else [[found, request]]
            segments[segment][index : index + 1] = taken
        elif size == FREE:
            segments = [merged([[n, CACHED if owner == request else owner] for n, owner in each]) for each in segments]
        else:
            segments = [each for each in segments if len(each) > 1 or each[0][1] != CACHED]
        peak = max(peak, sum(block[0] for blocks in segments for block in blocks))
    return peak


def merged(blocks):
    result = []
    for size, owner in blocks:
        if result and result[-1][1] == owner:
            result[-1][0] += size
        else:
            result.append([size, owner])
    return result


@st.composite
def histories(draw, blocks):
    events, live = [], []
    for request in range(1, draw(st.integers(2, 40))):
        events.append((request, 512 * draw(blocks)))
        live.append(request)
        while live and draw(st.booleans()):
            events.append((live.pop(draw(st.integers(0, len(live) - 1))), FREE))
        if draw(st.integers(0, 9)) == 9:
            events.append((0, EMPTY_THE_CACHE))
    return events


LARGE = histories(st.integers(2049, 200_000))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(histories(st.integers(1, 2048)), LARGE, st.sampled_from([None, 32, 64]))
def test_the_replay_matches_a_plain_one(small, large, split_mib):
    for events, is_small in ((small, True), (large, False)):
        pool = new_pool(AllocatorSettings(max_split_size_mb=split_mib), small=is_small).replay(events)
        assert pool.peak_bytes == plain_replay(events, is_small, (split_mib or math.inf) * MIB)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(LARGE)
def test_with_no_room_an_expandable_pool_holds_only_the_pages_that_are_in_use(events):
    pool = new_pool(AllocatorSettings(expandable_segments=True), small=False, limit_bytes=0).replay(events)
    live, most_pages, page = set(), 0, 20 * MIB
    for request, size in events:
        live = live | {request} if size > 0 else live - {request}
        blocks = sorted(pool.blocks[each] for each in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(blocks))
        assert size <= 0 or pool.blocks[request][1] - pool.blocks[request][0] == size
        pages = {at for start, end in blocks for at in range(start // page, math.ceil(end / page))}
        most_pages = max(most_pages, len(pages))
    assert pool.peak_bytes == most_pages * page


@pytest.mark.parametrize(("size", "reserved"), [(MIB, 2), (MIB + 512, 20), (10 * MIB, 10), (10 * MIB + 512, 12)])
def test_segment_sizes(size, reserved):
    assert new_pool(AllocatorSettings(), small=size <= MIB).replay([(1, size)]).peak_bytes == reserved * MIB


def test_only_wholly_free_segments_are_given_back():
    grows = [(1, 100), (1, FREE), (2, 120)]
    pinned = [(1, 100), (1, FREE), (3, 2), (2, 120)]
    assert peak_mib(grows) == 220
    assert peak_mib(grows, 150) == 120
    assert peak_mib(pinned, 150) == 220
    assert peak_mib(pinned, 150, max_split_size_mb=64) == 140
    assert peak_mib(pinned, 150, expandable_segments=True) == 140


def test_oversize_segments_go_first_and_no_more_of_them_than_is_needed():
    cached = [(1, 30), (2, 200), (1, FREE), (2, FREE), (3, 100)]
    pool = new_pool(AllocatorSettings(max_split_size_mb=64), small=False, limit_bytes=240 * MIB)
    pool.replay([(request, size * MIB) for request, size in [*cached, (4, 30)]])
    assert pool.peak_bytes == 230 * MIB
    assert pool.blocks[4] == pool.blocks[1]


def test_an_expandable_pool_keeps_the_block_that_can_grow_for_last():
    # The 30 MiB at the end would fit best, but taking the hole lets the last request grow from there.
    assert (
        peak_mib([(1, 40), (2, 10), (3, 30), (1, FREE), (3, FREE), (4, 25), (5, 50)], expandable_segments=True) == 100
    )


def test_sizes_round_to_divisions_of_a_power_of_two():
    sizes = np.array([1, 1200, 1200 * MIB, 1024 * MIB, 3 * MIB + 1])
    assert rounded(sizes, (4,)).tolist() == [512, 1536, 1280 * MIB, 1024 * MIB, 3.5 * MIB]
    assert rounded(sizes, (4, 1, 2)).tolist() == [512, 1536, 1536 * MIB, 1024 * MIB, 3 * MIB + 512]
