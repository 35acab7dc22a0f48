"""Fuse loops that share data and run over the same elements, as torch/_inductor/scheduler.py does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dryfit.predict.fusion.dataflow import Kind, Loop, Value
from dryfit.predict.fusion.inlining import Body
from dryfit.predict.fusion.target import Target

# max_fusion_size, score_fusion_memory_threshold and the reach of are_long_distant_nodes.
_MOST_BODIES = 64
_LEAST_SHARED_BYTES = 10
_FURTHEST_SIBLING = 64
_SIBLINGS_TRIED = 8
# reduction_split_factor in choices.py, on a GPU of 128 multiprocessors.
_SPLIT_ALONG_MEMORY = Loop(rows=256, length=8192)
_SPLIT_ACROSS_MEMORY = Loop(rows=8192, length=128)
# MixOrderReduction.can_fuse.
_MIXED_LEAST_ELEMENTS = 5 << 20
_MIXED_LEAST_ROWS = 4096
_MIXED_LONGEST_ROW = 16384

_ALONE = (Kind.LIBRARY, Kind.CONCATENATION, Kind.SCATTER)


class Group:
    """The loops of one kernel."""

    def __init__(self, body: Body, position: int) -> None:
        self.bodies, self.position = [body], position
        self.kind, self.loop = body.node.kind, body.node.loop
        self.loads, self.out_of_order = dict(body.loads), set(body.out_of_order)
        self.makes = dict.fromkeys(body.node.outputs)

    def absorb(self, later: "Group", loop: Loop, position: int) -> None:
        self.bodies += later.bodies
        self.loop, self.position = loop, position
        self.makes |= later.makes
        self.out_of_order |= later.out_of_order
        for value, share in later.loads.items():
            if value not in self.makes:
                self.loads[value] = max(self.loads.get(value, 0), share)


def is_split(loop: Loop, target: Target) -> bool:
    """A reduction with too few results to fill a GPU is done in two kernels."""
    limit = _SPLIT_ALONG_MEMORY if loop.along_memory else _SPLIT_ACROSS_MEMORY
    return target.uses_triton and loop.rows < limit.rows and loop.length > limit.length


def scheduled(bodies: Sequence[Body], target: Target) -> list[Group]:
    scheduler = _Scheduler(target)
    for position, body in enumerate(bodies):
        scheduler.add(Group(body, position))
    return sorted(scheduler.groups, key=lambda group: group.position)


class _Scheduler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.groups: dict[Group, None] = {}
        self._maker: dict[Value, Group] = {}
        self._readers: defaultdict[Value, dict[Group, None]] = defaultdict(dict)

    def add(self, group: Group) -> None:
        self._enter(group)
        while group.kind not in _ALONE and (merged := self._merge_one(group)):
            group = merged

    def _enter(self, group: Group) -> None:
        self.groups[group] = None
        self._maker.update(dict.fromkeys(group.makes, group))
        for value in group.loads:
            self._readers[value][group] = None

    def _merge_one(self, group: Group) -> Group | None:
        for other in self._neighbours(group):
            first, second = (other, group) if other.position < group.position else (group, other)
            loop = self._common_loop(first, second)
            if loop and (position := self._common_position(first, second)) is not None:
                del self.groups[second]
                for value in second.loads:
                    del self._readers[value][second]
                first.absorb(second, loop, position)
                self._enter(first)
                return first
        return None

    def _neighbours(self, group: Group) -> list[Group]:
        """Those that share the most data come first."""
        shared: defaultdict[Group, float] = defaultdict(float)
        for value, share in group.loads.items():
            for other in self._sharing(value, group):
                if other is not group and other.kind not in _ALONE:
                    shared[other] += value.size_bytes * share
        if group.kind is Kind.LISTS and len(self.groups) > 1:
            shared[list(self.groups)[-2]] += 0
        return sorted(shared, key=shared.__getitem__, reverse=True)

    def _sharing(self, value: Value, group: Group) -> Iterator[Group]:
        if value in self._maker:
            yield self._maker[value]
        if value.size_bytes >= _LEAST_SHARED_BYTES:
            for other in list(self._readers[value])[-_SIBLINGS_TRIED:]:
                same_elements = group.loads[value] == other.loads[value] == 1
                if same_elements and abs(other.position - group.position) <= _FURTHEST_SIBLING:
                    yield other

    def _common_loop(self, first: Group, second: Group) -> Loop | None:
        if first is second or not second.out_of_order.isdisjoint(first.makes):
            return None
        if Kind.LISTS in (first.kind, second.kind):
            return first.loop if first.kind is second.kind else None
        if len(first.bodies) + len(second.bodies) > _MOST_BODIES:
            return None
        short, long = sorted((first.loop, second.loop), key=lambda loop: loop.length)
        if short == long or (short.length == 1 and short.rows == long.rows):
            return long
        if short.length == 1:
            return long if short.rows == long.elements and self._takes_whole_loop(long, first, second) else None
        return short if self._sums_both_ways(short, long) else None

    def _takes_whole_loop(self, reduction: Loop, first: Group, second: Group) -> bool:
        """A kernel that has whole rows can go over them again. Any other can only add up what it makes."""
        if reduction.along_memory and not is_split(reduction, self._target):
            return True
        uses_result = first.loop == reduction and not second.loads.keys().isdisjoint(first.makes)
        # Inductor finds a common order of loops for the sums of gradients, but not for the means of images.
        return not self._target.is_cpu and not uses_result and first.bodies[0].node.backward

    def _sums_both_ways(self, rows: Loop, columns: Loop) -> bool:
        """One kernel can give both a layer norm's gradient and those of its weights."""
        return (
            self._target.uses_triton
            and rows.along_memory
            and columns == Loop(rows.length, rows.rows, False)
            and rows.elements >= _MIXED_LEAST_ELEMENTS
            and rows.rows >= max(_MIXED_LEAST_ROWS, 2 * rows.length)
            and rows.length <= _MIXED_LONGEST_ROW
        )

    def _common_position(self, first: Group, second: Group) -> int | None:
        """Where both could run: the second may move up if its inputs are ready, or the first down if none waits."""
        makers = (self._maker[value] for value in second.loads if value in self._maker)
        if all(maker.position <= first.position for maker in makers):
            return first.position
        readers = (reader for value in first.makes for reader in self._readers[value])
        return second.position if all(reader.position >= second.position for reader in readers) else None
