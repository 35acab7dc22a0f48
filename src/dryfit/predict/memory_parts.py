"""What the peak of memory is made of."""

from collections import Counter

from dryfit.predict.memory_requests import Requests
from dryfit.records.estimate import PeakParts
from dryfit.records.graph import BufferKind, Graph

_COPIES = ("aten._to_copy", "aten.clone")
_FORWARD = ("forward", "recompute", "evaluation")


def parts_at(graph: Graph, requests: Requests, position: int, allocated_bytes: int) -> PeakParts:
    """Whatever of ``allocated_bytes`` is not in a buffer counts as temporary."""
    live = requests.where((requests.allocated_at <= position) & (position < requests.freed_at) & (requests.buffer >= 0))
    totals: Counter[BufferKind] = Counter()
    given = {each.buffer for each in graph.model_inputs}
    for index, size in zip(live.buffer.tolist(), live.size.tolist(), strict=True):
        totals[_part(graph, index, given)] += size
    named = totals["weight"], totals["gradient"], totals["optimizer"], totals["activation"] + totals["input"]
    return PeakParts(
        weights_bytes=named[0],
        gradients_bytes=named[1],
        optimizer_bytes=named[2],
        activations_bytes=named[3],
        temporaries_bytes=allocated_bytes - sum(named),
    )


def _part(graph: Graph, index: int, given: set[int]) -> BufferKind:
    """A buffer's kind says whether backward needs it. Here it matters more what would make it smaller."""
    buffer = graph.buffers[index]
    if buffer.kind not in ("activation", "temporary"):
        return buffer.kind
    maker = graph.ops[buffer.allocated_at]
    role = graph.scopes[maker.scope].role
    source = graph.buffers[maker.inputs[0]] if maker.inputs and maker.inputs[0] >= 0 else None
    if source and source.kind == "weight" and graph.calls[maker.call].name in _COPIES and role != "optimizer":
        return "weight"
    return "activation" if role in _FORWARD or index in given else buffer.kind
