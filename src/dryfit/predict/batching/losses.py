"""Whether a loss is a sum over samples, so that micro-batches add up to it."""

from collections.abc import Sequence

from dryfit.predict.batching.following import Followed
from dryfit.records.graph import Call, Graph

_LINEAR = ("add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy")


def pools(call: Call, runs: Sequence[object]) -> bool:
    """The batch is in what it reads and not in what it writes. ``runs`` are a variant's, one for each operand."""
    split = len(call.inputs)
    return call.kind != "view" and any(runs[:split]) and not any(runs[split:])


def bends_pooled_values(graph: Graph, found: Followed) -> bool:
    """As a Dice loss divides two sums over the batch, or an RMSE takes the root of one."""
    differentiated = {-op.node for op in graph.ops if op.node < 0}
    calls = [graph.calls[each.call] for each in found.variants]
    pooling = [pools(call, each.placement.runs) for call, each in zip(calls, found.variants, strict=True)]
    pooled: set[int] = set()
    newest_node = 0
    for op, original in zip(found.ops, graph.ops, strict=True):
        # Only the first op with a node's number made that node.
        if original.node <= 0 or original.node == newest_node:
            continue
        newest_node, are_pooled = original.node, [buffer in pooled for buffer in op.inputs]
        if any(are_pooled) and original.node in differentiated and not _is_linear(calls[op.call], are_pooled):
            return True
        if any(are_pooled) or pooling[op.call]:
            pooled.update(op.outputs)
    return False


def _is_linear(call: Call, are_pooled: list[bool]) -> bool:
    name = call.name.removeprefix("aten.").removesuffix("_")
    if name == "mul":
        return sum(are_pooled) == 1
    if name == "div":
        return not any(are_pooled[1:])
    return call.kind == "view" or name in _LINEAR
