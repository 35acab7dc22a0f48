"""Norms, softmax and losses as reductions and pointwise steps, after torch/_decomp/decompositions.py."""

from collections.abc import Callable, Iterator

from dryfit.predict.fusion.builder import Builder, in_fp32
from dryfit.predict.fusion.dataflow import Loop, Node, Read, Value, dense
from dryfit.records.graph import Operand

_WELFORD_STEPS = 4


def _operand(node: Node, name: str) -> Operand:
    return {operand.name: operand for operand in node.call.inputs}[name]


def _gradients(node: Node, count: int) -> Iterator[Value | None]:
    """The outputs in the order of the schema, with None for each that was not asked for."""
    outputs = iter(node.outputs)
    wanted = node.call.attributes.get("output_mask", [True] * count)
    every = len(node.outputs) >= count
    return (next(outputs, None) if every or each else None for each in wanted)


def _last_axes(builder: Builder, node: Node) -> tuple[Loop, Loop]:
    """The loops along a layer norm's rows and down its columns."""
    source = _operand(node, "input")
    rank, normalised = len(source.shape), len(node.call.attributes["normalized_shape"])
    rows = builder.loop_over(source, range(rank - normalised, rank))
    return rows, Loop(rows.length, rows.rows, False)


def _normalised(builder: Builder, node: Node, statistics: list[Read]) -> Read:
    """The backward pass works this out again, and the partitioner merges the two."""
    reads = (node.read("input"), *statistics)
    if reads not in builder.shared:
        builder.shared[reads] = builder.pointwise(reads, in_fp32(_operand(node, "input")), 2)
    return builder.shared[reads]


def _layer_norm(builder: Builder, node: Node) -> None:
    """Also the RMS norm, which has no mean."""
    (result, *means, scale), (rows, _) = node.outputs, _last_axes(builder, node)
    source = [node.read("input")]
    centres = [builder.reduce(source, rows, mean) for mean in means]
    spread = builder.pointwise([builder.reduce(source, rows, steps=_WELFORD_STEPS)], scale, 2)
    builder.pointwise([_normalised(builder, node, [*centres, spread]), *node.named("weight", "bias")], result, 2)


def _layer_norm_backward(builder: Builder, node: Node) -> None:
    has_mean = bool(node.named("mean"))
    for_input, for_weight, *for_bias = _gradients(node, 2 + has_mean)
    rows, columns = _last_axes(builder, node)
    gradient, normalised = node.read("grad_out"), _normalised(builder, node, node.named("mean", "rstd"))
    if for_input:
        scaled = builder.pointwise([gradient, *node.named("weight")], in_fp32(for_input.operand))
        sums = [builder.reduce(reads, rows) for reads in [[scaled]] * has_mean + [[scaled, normalised]]]
        builder.pointwise([scaled, normalised, *sums, node.read("rstd")], for_input, 6)
    for result, reads in zip((for_weight, *for_bias), ([gradient, normalised], [gradient]), strict=False):
        if result:
            builder.reduce(reads, columns, result)


def _per_channel(builder: Builder, node: Node) -> Loop:
    source = _operand(node, "input")
    return builder.loop_over(source, (0, *range(2, len(source.shape))))


def _batch_norm(builder: Builder, node: Node) -> None:
    (result, *statistics), source = node.outputs, node.read("input")
    running = node.named("running_mean", "running_var")
    if node.call.attributes.get("training", "_no_" not in node.call.name):
        loop = _per_channel(builder, node)
        mean = builder.reduce([source], loop, statistics[0])
        scale = builder.pointwise([builder.reduce([source], loop, steps=_WELFORD_STEPS)], statistics[1], 2)
        used, statistics = [mean, scale], statistics[2:]
    else:
        used = running
    builder.pointwise([source, *used, *node.named("weight", "bias")], result, 8)
    for unused in statistics:
        builder.pointwise([], unused)


def _batch_norm_backward(builder: Builder, node: Node) -> None:
    for_input, for_weight, for_bias = _gradients(node, 3)
    loop, reads = _per_channel(builder, node), node.named("grad_out", "grad_output", "input")
    trains = node.call.attributes.get("train", True)
    statistics = node.named(*(("save_mean", "save_invstd", "save_var") if trains else ("running_mean", "running_var")))
    gradient = node.named("grad_out", "grad_output")
    sums = [builder.reduce(gradient, loop, for_bias), builder.reduce([*reads, *statistics[:1]], loop, steps=3)]
    if for_weight:
        builder.pointwise([sums[1], *statistics[1:]], for_weight)
    if for_input:
        builder.pointwise([*(reads + sums if trains else gradient), *statistics, *node.named("weight")], for_input, 12)


def _per_group(builder: Builder, node: Node, groups: int) -> Loop:
    source = _operand(node, "input")
    rows = source.shape[0] * groups
    return Loop(rows, source.elements // rows, builder.loop_over(source, range(2, len(source.shape))).along_memory)


def _group_norm(builder: Builder, node: Node) -> None:
    (result, mean, scale), source = node.outputs, node.read("input")
    loop = _per_group(builder, node, node.call.attributes["group"])
    centre = builder.reduce([source], loop, mean)
    spread = builder.pointwise([builder.reduce([source], loop, steps=_WELFORD_STEPS)], scale, 2)
    builder.pointwise([source, centre, spread, *node.named("weight", "bias")], result, 4)


def _group_norm_backward(builder: Builder, node: Node) -> None:
    for_input, *for_parameters = _gradients(node, 3)
    loop, (gradient, source) = _per_group(builder, node, node.call.attributes["C"]), node.named("grad_out", "input")
    sums = [builder.reduce(reads, loop).scattered() for reads in ([gradient, source], [gradient])]
    small = [*sums, *node.named("mean", "rstd", "weight")]
    if for_input:
        builder.pointwise([gradient, source, *small], for_input, 6)
    for result in filter(None, for_parameters):
        builder.pointwise(small, result)


def _along_dim(builder: Builder, node: Node) -> Loop:
    return builder.loop_over(node.call.outputs[0], [node.call.attributes["dim"]])


def _softmax(builder: Builder, node: Node) -> None:
    loop, source, result = _along_dim(builder, node), node.reads[0], node.outputs[0]
    largest = builder.reduce([source], loop)
    total = builder.reduce([source, largest], loop, steps=3, transcendental=True)
    builder.pointwise([source, largest, total], result, 3, transcendental="log" not in node.call.name)


def _softmax_backward(builder: Builder, node: Node) -> None:
    total = builder.reduce(node.reads, _along_dim(builder, node), steps=2)
    builder.pointwise([*node.reads, total], node.outputs[0], 3)


def _log_softmax_backward(builder: Builder, node: Node) -> None:
    total = builder.reduce(node.reads[:1], _along_dim(builder, node))
    builder.pointwise([*node.reads, total], node.outputs[0], 3, transcendental=True)


def _nll_loss(builder: Builder, node: Node) -> None:
    (loss, total_weight), targets = node.outputs, _operand(node, "target").elements
    picked = node.read("self").scattered(targets / _operand(node, "self").elements)
    each = builder.pointwise([picked, *node.named("target", "weight")], dense((targets,)), 4)
    builder.reduce(node.named("target", "weight"), Loop(1, targets), total_weight)
    builder.reduce([each], Loop(loss.operand.elements, targets // loss.operand.elements), loss)


def _nll_loss_backward(builder: Builder, node: Node) -> None:
    """A comparison of each column with the target, which never needs the scores."""
    builder.pointwise(node.named("grad_output", "target", "weight", "total_weight"), node.outputs[0], 6)


def _elementwise_loss(builder: Builder, node: Node) -> None:
    source, result = node.call.inputs[0], node.outputs[0]
    each = builder.pointwise(node.reads, in_fp32(source), 4, transcendental="entropy" in node.call.name)
    builder.reduce([each], Loop(result.operand.elements, source.elements // result.operand.elements), result)


DECOMPOSITIONS: dict[str, Callable[[Builder, Node], None]] = {
    name: decomposition
    for names, decomposition in {
        "native_layer_norm _fused_rms_norm": _layer_norm,
        "native_layer_norm_backward _fused_rms_norm_backward": _layer_norm_backward,
        """cudnn_batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_with_update _batch_norm_no_update""": _batch_norm,
        "cudnn_batch_norm_backward native_batch_norm_backward batch_norm_backward": _batch_norm_backward,
        "native_group_norm": _group_norm,
        "native_group_norm_backward": _group_norm_backward,
        "_softmax _safe_softmax _log_softmax": _softmax,
        "_softmax_backward_data": _softmax_backward,
        "_log_softmax_backward_data": _log_softmax_backward,
        "nll_loss_forward nll_loss2d_forward": _nll_loss,
        "nll_loss_backward nll_loss2d_backward": _nll_loss_backward,
        "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits": _elementwise_loss,
    }.items()
    for name in names.split()
}
