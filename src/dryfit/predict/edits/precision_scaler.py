"""What a GradScaler adds to each update (torch/amp/grad_scaler.py)."""

from collections.abc import Iterator

from dryfit.predict.edits.optimizer_updates import GRAD_SCALER, Update, updates_in
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import TO_HOST, Graph, Op, Scope

# Scaling the loss and its gradient, inverting the scale in float64, and clearing and copying the overflow flag.
_SCALAR_OPS = ("mul", "mul", "_to_copy", "reciprocal", "_to_copy", "zeros_like", "_to_copy", "_to_copy")


def with_scaler(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    scope, scale = rewriter.scope_id(Scope("other")), rewriter.new_scalar(kept_until=len(graph.ops))
    for step in _optimizer_steps(graph):
        first, last = step.positions[0], step.positions[-1]
        rewriter.replace_op(first, [*_unscaling(rewriter, step, scope, scale), *rewriter.ops_at(first)])
        growth = rewriter.new_op("aten._amp_update_scale_", scope, [scale.passed_as("self", written=True)], [scale])
        rewriter.replace_op(last, [*rewriter.ops_at(last), growth])
    return rewriter.finish()


def _optimizer_steps(graph: Graph) -> list[Update]:
    """Each with all the optimizer's parameter groups."""
    steps: list[Update] = []
    for optimizer, positions in updates_in(graph):
        continues = steps and steps[-1].optimizer is optimizer and steps[-1].positions.stop == positions.start
        start = steps.pop().positions.start if continues else positions.start
        steps.append(Update(optimizer, range(start, positions.stop)))
    return steps


def _unscaling(rewriter: Rewriter, step: Update, scope: int, scale: Tensor) -> Iterator[Op]:
    flag = rewriter.new_scalar()
    for name in _SCALAR_OPS:
        yield rewriter.new_op(f"aten.{name}", scope, [scale.passed_as("self")], [flag], "pointwise")
    gradients = [each.passed_as("self", written=True) for each in step.tensors(rewriter.graph, "gradient")]
    scalars = flag.passed_as("found_inf", written=True), scale.passed_as("inv_scale")
    yield rewriter.new_op("aten._amp_foreach_non_finite_check_and_unscale_", scope, [*gradients, *scalars])
    if "fused" not in step.optimizer.options:
        read = [flag.passed_as("self")]
        yield rewriter.new_op(TO_HOST, scope, read, syncs=True, non_blocking=False, via="item", library=GRAD_SCALER)
