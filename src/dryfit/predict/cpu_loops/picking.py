"""Operators that work out an address for each element: pooling, resampling, gathers, scatters and sorts."""

import math

from dryfit.predict.cpu_loops.loop import (
    Code,
    Loop,
    Rule,
    aten,
    is_channels_last,
    named,
    setup,
    stream,
    sweep,
    traffic_bytes,
    widest,
)
from dryfit.records.graph import Call, Operand


def _taps(code: Code, image: Operand, taps: float, moved_bytes: float) -> Loop:
    """Channels-last images are vectorised across their channels. Others go a plane to a thread, in scalar code."""
    if is_channels_last(image):
        return sweep(Code.NORM, taps, moved_bytes)
    return sweep(code, taps, moved_bytes, tasks=math.prod(image.shape[:2]))


def _pooling(code: Code) -> Rule:
    def rule(call: Call) -> list[Loop]:
        window = call.attributes["kernel_size"]
        taps = window[0] ** (3 if "3d" in call.name else 2) if len(window) == 1 else math.prod(window)
        pooled = call.inputs[0] if call.name.endswith("_backward") else call.outputs[0]
        # Finding a window's edges and storing its result cost about as much as a tap.
        return [_taps(code, pooled, (taps + 1) * pooled.elements, traffic_bytes(call))]

    return rule


def _max_pool_backward(call: Call) -> list[Loop]:
    """The saved indices say where each gradient goes."""
    gradient = call.inputs[0]
    return [stream(call.outputs[0], visits=1), _taps(Code.TAP, gradient, gradient.elements, traffic_bytes(call))]


def _resampling(taps: int) -> Rule:
    return lambda call: [_taps(Code.TAP, widest(call), taps * widest(call).elements, traffic_bytes(call))]


def _rows(count: float, like: Operand, visits: int) -> list[Loop]:
    """Whole rows of a table, each moved by vector code."""
    elements = count * like.shape[-1]
    main = sweep(Code.ARITHMETIC, elements, visits * elements * like.element_bytes)
    return [setup(2), main, Loop(Code.ROW, count, main.tasks)]


def _embedding(call: Call) -> list[Loop]:
    return _rows(named(call)["indices"].elements, call.outputs[0], visits=2)


def _embedding_bag(call: Call) -> list[Loop]:
    """FBGEMM sums each bag in registers, so that only reading the rows takes time."""
    count, table = named(call)["indices"].elements, named(call)["weight"]
    read_bytes = min(count * table.shape[-1] * table.element_bytes, table.distinct_bytes)
    return [setup(4), Loop(Code.ROW, count, call.outputs[0].shape[0], read_bytes, 1)]


def _embedding_backward(call: Call) -> list[Loop]:
    count, table = named(call)["indices"].elements, call.outputs[0]
    return [stream(table, visits=1), *_rows(count, table, visits=3)]


def _embedding_bag_backward(call: Call) -> list[Loop]:
    """The indices are sorted first, so that each row of the gradient belongs to one thread."""
    count = named(call)["indices"].elements
    return [setup(8), _sorting(count, count), *_embedding_backward(call)]


def _sorting(elements: float, length: float) -> Loop:
    return Loop(Code.COMPARISON, elements * math.log2(max(length, 2)), elements / length, forks=1)


def _sort(call: Call) -> list[Loop]:
    keys = widest(call)
    length = keys.shape[call.attributes["dim"]] if keys.shape and "dim" in call.attributes else keys.elements
    return [setup(4), _sorting(keys.elements, length)]


def _gather(call: Call) -> list[Loop]:
    result = call.outputs[0]
    return [setup(2), sweep(Code.SCALAR, result.elements, 2 * result.distinct_bytes)]


def _scatter(call: Call) -> list[Loop]:
    target, *others = call.inputs
    elements = max((operand.elements for operand in others), default=target.elements)
    update = sweep(Code.TAP, elements, 3 * elements * target.element_bytes)
    return [setup(2), update] if target.written else [setup(3), stream(target, visits=2), update]


def _nll_loss(call: Call) -> list[Loop]:
    picking = [setup(), Loop(Code.ROW, named(call)["target"].elements)]
    return [*picking, stream(call.outputs[0], visits=1)] if call.name.endswith("_backward") else picking


def _both_ways(names: str, rule: Rule) -> dict[str, Rule]:
    return aten(" ".join(f"{name} {name}_backward" for name in names.split()), rule)


RULES: dict[str, Rule] = {
    **aten("max_pool2d max_pool2d_with_indices max_pool3d_with_indices", _pooling(Code.MAXIMUM_TAP)),
    **aten("max_pool2d_with_indices_backward max_pool3d_with_indices_backward", _max_pool_backward),
    **_both_ways("avg_pool2d avg_pool3d", _pooling(Code.TAP)),
    **_both_ways(
        """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d""",
        _resampling(1),
    ),
    **_both_ways("upsample_linear1d", _resampling(2)),
    **_both_ways("upsample_bilinear2d _upsample_bilinear2d_aa grid_sampler_2d cudnn_grid_sampler", _resampling(4)),
    **_both_ways("upsample_trilinear3d grid_sampler_3d", _resampling(8)),
    **_both_ways("upsample_bicubic2d _upsample_bicubic2d_aa", _resampling(16)),
    **aten("embedding", _embedding),
    **aten("embedding_dense_backward", _embedding_backward),
    **aten("_embedding_bag _embedding_bag_forward_only", _embedding_bag),
    **aten("_embedding_bag_backward _embedding_bag_dense_backward", _embedding_bag_backward),
    **aten("sort argsort randperm _unique2 unique_dim", _sort),
    **aten("index _unsafe_index index_select gather take", _gather),
    **aten("scatter scatter_add scatter_reduce index_put _index_put_impl index_add index_copy", _scatter),
    **aten("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward", _nll_loss),
}
