"""Walk a graph with autocast switched on where the edited script would have it on."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from dryfit.predict.edits.precision_backward import Backward
from dryfit.predict.edits.precision_casts import Casts
from dryfit.predict.edits.precision_forward import Forward
from dryfit.records.graph import Graph, Op

_Stage = Literal["model", "between", "backward", "outside"]
_STAGES: dict[str, _Stage] = {"setup": "outside", "optimizer": "outside", "other": "between", "backward": "backward"}


def under_autocast(graph: Graph, dtype: str) -> Graph:
    """It is on from a model's first op to the backward pass, which takes in the loss.

    Accelerate, and so the Trainer, wraps the model alone.
    """
    casts = Casts(graph, dtype)
    forward = Forward(casts)
    backward = Backward(casts, forward)
    wraps_model_only = graph.sites.framework in ("trainer", "accelerate")
    span_starts = {span.start for span in graph.spans}
    is_on = False
    for stage, positions in _stretches(graph):
        was_on, is_on = is_on, stage == "model" or (is_on and stage == "between")
        if was_on and (not is_on or _is_new_evaluation(graph, positions.start)):
            forward.leave_autocast(positions.start)
        if stage == "backward":
            backward.run(positions)
            continue
        for position in positions:
            if is_on and stage == "between" and position in span_starts:
                is_on = False
                forward.leave_autocast(position)
            forward.run(position, graph.ops[position], is_on)
        if stage == "model" and wraps_model_only:
            if _role(graph, positions.start) in ("forward", "evaluation"):
                forward.widen_outputs(positions.stop)
            is_on = False
            forward.leave_autocast(positions.stop)
    forward.leave_autocast(len(graph.ops))
    return casts.finish()


def _stretches(graph: Graph) -> Iterator[tuple[_Stage, range]]:
    by_scope = ["outside" if scope.on_host else _STAGES.get(scope.role, "model") for scope in graph.scopes]

    def stage_of(op: Op) -> _Stage:
        # A checkpointed function that is no module is recomputed in the backward pass's own scope.
        return "model" if op.node > 0 and by_scope[op.scope] == "backward" else by_scope[op.scope]

    stop = 0
    for stage, ops in groupby(graph.ops, stage_of):
        start, stop = stop, stop + len(list(ops))
        yield stage, range(start, stop)


def _is_new_evaluation(graph: Graph, position: int) -> bool:
    """Each batch of an evaluation enters autocast anew, and so casts the weights again."""
    return _role(graph, position) == "evaluation"


def _role(graph: Graph, position: int) -> str:
    return graph.scopes[graph.ops[position].scope].role
