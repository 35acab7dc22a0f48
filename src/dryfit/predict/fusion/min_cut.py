"""The cheapest set of vertices that separates the sources of a directed graph from its sinks."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)
_Residual = defaultdict[int, dict[int, float]]
_SINK = -1


def cheapest_cut(
    costs: Mapping[Vertex, int],
    edges: Iterable[tuple[Vertex, Vertex]],
    sources: Collection[Vertex],
    sinks: Iterable[Vertex],
) -> list[Vertex]:
    """Sources and sinks may themselves be cut. Of equally cheap cuts, this is the nearest to the sinks."""
    # Vertex n becomes an edge from 2n to 2n + 1, which is the only kind that can fill.
    entry = {vertex: 2 * index for index, vertex in enumerate(costs)}
    arcs = [
        *((entry[vertex], entry[vertex] + 1, cost) for vertex, cost in costs.items()),
        *((entry[tail] + 1, entry[head], math.inf) for tail, head in edges),
        *((entry[vertex] + 1, _SINK, math.inf) for vertex in sinks),
    ]
    room: _Residual = defaultdict(dict)
    for tail, head, capacity in arcs:
        room[tail][head], room[head][tail] = capacity, 0
    # A source that cannot reach the sink never will again, so each search stays in its own small component.
    for source in sources:
        while path := _path_to_sink(room, entry[source]):
            flow = min(room[tail][head] for tail, head in path)
            for tail, head in path:
                room[tail][head] -= flow
                room[head][tail] += flow
    drains = _reaching_sink(room)
    return [vertex for vertex, start in entry.items() if start not in drains and start + 1 in drains]


def _path_to_sink(room: _Residual, start: int) -> list[tuple[int, int]]:
    came_from, queue = {start: start}, deque([start])
    while queue and _SINK not in came_from:
        tail = queue.popleft()
        for head, capacity in room[tail].items():
            if capacity and head not in came_from:
                came_from[head] = tail
                queue.append(head)
    path, head = [], _SINK
    while head != start and head in came_from:
        path.append((came_from[head], head))
        head = came_from[head]
    return path


def _reaching_sink(room: _Residual) -> set[int]:
    reached, stack = {_SINK}, [_SINK]
    while stack:
        head = stack.pop()
        found = [tail for tail in room[head] if tail not in reached and room[tail][head]]
        reached.update(found)
        stack += found
    return reached
