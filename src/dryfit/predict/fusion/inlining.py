"""Decide which values get a buffer. The rest are worked out afresh inside each loop that reads them.

The thresholds are those of ``GraphLowering.run_node`` and ``StorageBox`` in torch/_inductor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dryfit.predict.fusion.dataflow import Kind, Node, Value, users_of
from dryfit.predict.fusion.target import Target

_MOST_READS_IF_REUSED = 4
_MOST_READS = {"cpu": 12, "gpu": 8}
_MOST_STEPS = {"cpu": 50, "gpu": 30}
_MOST_STEPS_OF_ALL = 100


@dataclass(eq=False, slots=True)
class Body:
    """A node, with all that is inlined in it."""

    node: Node
    parts: dict[Node, None] = field(default_factory=dict)
    loads: dict[Value, float] = field(default_factory=dict)
    """The share that it reads of each stored value."""
    out_of_order: set[Value] = field(default_factory=set)

    def load(self, value: Value, share: float, in_order: bool) -> None:
        self.loads[value] = min(self.loads.get(value, 0) + share, 1)
        if not in_order:
            self.out_of_order.add(value)


def stored_bodies(program: Sequence[Node], target: Target) -> list[Body]:
    users = users_of(program)
    inlined: dict[Value, Body] = {}
    stored = []
    for node in program:
        body = _body(node, inlined)
        if node.kind is Kind.POINTWISE and not _is_stored(body, users[node.outputs[0]], target):
            inlined[node.outputs[0]] = body
        else:
            stored.append(body)
    return stored


def _body(node: Node, inlined: dict[Value, Body]) -> Body:
    body = Body(node)
    for value, share, in_order in node.reads:
        if inner := inlined.get(value):
            body.parts.update(inner.parts)
            for loaded, part in inner.loads.items():
                body.load(loaded, share * part, in_order and loaded not in inner.out_of_order)
        else:
            body.load(value, share, in_order)
    body.parts[node] = None
    return body


def _is_stored(body: Body, users: list[Node], target: Target) -> bool:
    value, reads = body.node.outputs[0], len(body.loads)
    if value.kept or any(_needs_buffer(user, value) for user in users):
        return True
    device = "cpu" if target.is_cpu else "gpu"
    steps = reads + sum(part.steps for part in body.parts)
    is_large = steps > _MOST_STEPS[device]
    # Inductor's hint to store a value is taken only if the value has several inputs.
    hinted = is_large or reads > _MOST_READS[device] or any(user.kind is Kind.WINDOW for user in users)
    if (hinted and reads > 1) or steps > _MOST_STEPS_OF_ALL:
        return True
    is_slow = target.is_cpu and any(part.transcendental for part in body.parts)
    return len(users) > 1 and (is_large or is_slow or reads > _MOST_READS_IF_REUSED)


def _needs_buffer(user: Node, value: Value) -> bool:
    return user.kind in (Kind.LIBRARY, Kind.LISTS) or (user.kind is Kind.SCATTER and user.reads[0].value is value)
