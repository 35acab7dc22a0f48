"""Pooling, resampling and padding: each output looks at a small window of the input."""

import math

from dryfit.predict.kernels.kernel import Family, Kernel, Rule, aten, is_channels_last, sweep, sweeping
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Call

# From upsample_bilinear2d_out_frame in ATen's UpSampleBilinear2d.cu.
_PIXELS_PER_BLOCK = 1024


def _pool(call: Call) -> list[Kernel]:
    """A thread makes one output."""
    window, result = call.attributes["kernel_size"], call.outputs[0]
    axes = 3 if "3d" in call.name else 2
    taps = window[0] ** axes if len(window) == 1 else math.prod(window)
    kernel = sweep(call, Family.WINDOW, routine=Routine.WINDOW_LAST if is_channels_last(result) else Routine.WINDOW)
    return [kernel._replace(flops=taps * result.elements, elements=result.elements)]


def _pool_backward(call: Call) -> list[Kernel]:
    """A thread makes one element of the image's gradient, from the few windows that cover it."""
    kernel = sweep(call, Family.WINDOW, routine=Routine.WINDOW_GRADIENT)
    return [kernel._replace(flops=call.inputs[0].elements) if "max" in call.name else kernel]


def _interpolation(taps: int) -> Rule:
    def rule(call: Call) -> list[Kernel]:
        kernel, result = sweep(call, Family.WINDOW, taps), call.outputs[0]
        if is_channels_last(result):
            return [kernel._replace(routine=Routine.WINDOW_LAST)]
        blocks = math.ceil(math.prod(result.shape[2:]) / _PIXELS_PER_BLOCK)
        threads = blocks * _PIXELS_PER_BLOCK * math.prod(result.shape[:2])
        return [kernel._replace(routine=Routine.PLANE_LOOP, elements=threads, blocks=blocks)]

    return rule


def _with_backward(names: str, rule: Rule) -> dict[str, Rule]:
    return aten(names, rule) | aten(" ".join(f"{name}_backward" for name in names.split()), rule)


_one_tap = sweeping(Family.WINDOW)

RULES = {
    **_with_backward(
        """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d""",
        _one_tap,
    ),
    **aten("avg_pool2d avg_pool3d max_pool2d max_pool2d_with_indices max_pool3d_with_indices", _pool),
    **aten("max_pool2d_with_indices_backward max_pool3d_with_indices_backward", _pool_backward),
    **aten("avg_pool2d_backward avg_pool3d_backward", _pool_backward),
    **aten("im2col col2im max_unpool2d max_unpool3d", _one_tap),
    **_with_backward("upsample_linear1d", sweeping(Family.WINDOW, 2)),
    **aten("upsample_bilinear2d_backward", sweeping(Family.WINDOW, 4)),
    **_with_backward("_upsample_bilinear2d_aa grid_sampler_2d", sweeping(Family.WINDOW, 4)),
    **_with_backward("cudnn_grid_sampler", sweeping(Family.WINDOW, 4)),
    **_with_backward("upsample_trilinear3d grid_sampler_3d", sweeping(Family.WINDOW, 8)),
    **aten("upsample_bicubic2d_backward", sweeping(Family.WINDOW, 16)),
    **_with_backward("_upsample_bicubic2d_aa", sweeping(Family.WINDOW, 16)),
    **aten("upsample_bilinear2d", _interpolation(4)),
    **aten("upsample_bicubic2d", _interpolation(16)),
}
