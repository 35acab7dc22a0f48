"""Choose what the forward pass saves and what the backward pass works out again.

This follows ``solve_min_cut`` in torch/_functorch/partitioners.py, with its default settings.
"""

import dataclasses
import math
from collections.abc import Sequence

from dryfit.predict.fusion.dataflow import Kind, Node, Read, Storage, Value, users_of, without_dead_code
from dryfit.predict.fusion.min_cut import cheapest_cut

# Each step further from the backward pass makes a value this much less attractive to save, up to a limit.
_DISTANCE_BIAS = 1.1
_FURTHEST = 100
_LEAST_SHRINKING = 4
_LONGEST_CHAIN = 100


def partitioned(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The forward and the backward program."""
    alive = without_dead_code(nodes)
    forward, backward = [node for node in alive if not node.backward], [node for node in alive if node.backward]
    if not forward or not backward:
        return forward, backward
    saved = _Joint(forward, backward).saved()
    for value in saved:
        value.kept = value.storage.saved = True
    return without_dead_code(forward), _with_recomputation(backward, {node: n for n, node in enumerate(forward)}, saved)


def _is_fusible(node: Node | None) -> bool:
    return node is not None and (node.recomputable or node.kind is Kind.RANDOM)


def _fuses_into(value: Value, user: Node) -> bool:
    return user.call.name == "aten.cat" or (_is_fusible(value.maker) and _is_fusible(user))


class _Joint:
    def __init__(self, forward: list[Node], backward: list[Node]) -> None:
        self._forward, self._backward = forward, backward
        self._users = users_of(forward + backward)
        self._order = {node: index for index, node in enumerate(forward) if not node.optional}
        self._distance: dict[Value, float] = {}
        self._banned = self._used_far_apart() | self._ends_of_long_chains()

    def saved(self) -> set[Value]:
        reads = (read.value for node in self._backward for read in node.reads)
        needed = [value for value in dict.fromkeys(reads) if not (value.maker and value.maker.backward)]
        for node in reversed(self._forward):
            self._distance.update({value: self._steps_to_backward(value) for value in node.outputs})
        costs: dict[Value, int] = {}
        edges, sources, stack = [], [], list(needed)
        while stack:
            if (value := stack.pop()) in costs:
                continue
            costs[value] = self._cost(value)
            if value.maker and self._may_recompute(value, value.maker):
                edges += [(read.value, value) for read in value.maker.reads]
                stack += [read.value for read in value.maker.reads]
            else:
                sources.append(value)
        return set(cheapest_cut(costs, edges, sources, needed))

    def _steps_to_backward(self, value: Value) -> float:
        steps = (
            1 if user.backward or user.optional else user.steps + self._distance[result]
            for user in self._users[value]
            for result in user.outputs
        )
        return min(steps, default=math.inf)

    def _cost(self, value: Value) -> int:
        """Saving costs a write and a read. A value that is written out anyway costs only the read."""
        if value.is_weight:
            return 0
        written = value.kept or not all(_fuses_into(value, user) for user in self._users[value])
        bias = _DISTANCE_BIAS ** min(self._steps_to_backward(value), _FURTHEST)
        return int(value.size_bytes * bias) * (1 if written else 2)

    def _may_recompute(self, value: Value, maker: Node) -> bool:
        if maker.optional:
            return True
        if not maker.recomputable or maker in self._banned:
            return False
        if any(user.backward and not _fuses_into(value, user) for user in self._users[value]):
            return False
        read_bytes = max((read.value.size_bytes * read.share for read in maker.reads), default=0)
        return value.size_bytes * _LEAST_SHRINKING >= read_bytes

    def _used_far_apart(self) -> set[Node]:
        """Users of one value that have a library call between them, as the sums along a residual stream do."""
        barrier: dict[Node, float] = {}
        for node, position in reversed(self._order.items()):
            after = (barrier[user] for value in node.outputs for user in self._users[value] if user in barrier)
            barrier[node] = min(after, default=math.inf) if _is_fusible(node) else position
        banned: set[Node] = set()
        for value, users in self._users.items():
            if len(users) > 1 and not value.is_given:
                forward = [user for user in users if user in barrier]
                first = min((barrier[user] for user in forward), default=math.inf)
                banned.update(user for user in forward if self._order[user] > first)
        return banned

    def _ends_of_long_chains(self) -> set[Node]:
        depth: dict[Node | None, int] = {}
        for node in filter(_is_fusible, self._order):
            depth[node] = (1 + max((depth.get(read.value.maker, 0) for read in node.reads), default=0)) % _LONGEST_CHAIN
        return {node for node, steps in depth.items() if node and not steps}


def _with_recomputation(backward: list[Node], forward: dict[Node, int], saved: set[Value]) -> list[Node]:
    """Each forward node runs again just before the first backward node that needs it."""
    twins: dict[Value, Value] = {}
    program = []
    for node in backward:
        for original in sorted(_missing(node, forward, saved, twins), key=forward.__getitem__):
            (value,) = original.outputs
            reads = _redirected(original.reads, twins)
            twins[value] = Value(value.operand, Storage(value.size_bytes))
            program.append(
                dataclasses.replace(original, origin=node.origin, backward=True, reads=reads, outputs=[twins[value]])
            )
        node.reads = _redirected(node.reads, twins)
        program.append(node)
    return program


def _missing(node: Node, forward: dict[Node, int], saved: set[Value], twins: dict[Value, Value]) -> set[Node]:
    missing: set[Node] = set()
    stack = [node]
    while stack:
        for value, *_ in stack.pop().reads:
            maker = value.maker
            if maker and maker in forward and maker not in missing and value not in saved and value not in twins:
                missing.add(maker)
                stack.append(maker)
    return missing


def _redirected(reads: list[Read], twins: dict[Value, Value]) -> list[Read]:
    return [read._replace(value=twins[read.value]) if read.value in twins else read for read in reads]
