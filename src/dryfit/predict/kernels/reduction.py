"""Reductions, and the norms, softmaxes and losses built on them."""

import math

from dryfit.predict.kernels.copies import dense_copies
from dryfit.predict.kernels.elementwise import TRANSCENDENTAL_FLOPS
from dryfit.predict.kernels.kernel import Family, Kernel, aten, is_channels_last, largest, sweep, sweeping
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Call, Operand

# Mean, variance, centring, scaling and shifting.
_NORM_FLOPS = 8
# From ATen's SoftMax.cu: a warp keeps a row of up to this size in its registers, padded to a power of two.
_WARP_ROW_ELEMENTS, _WARP_ROW_BYTES = 2048, 8192
# A longer row is read three times, for its maximum, its sum and the result, unless shared memory holds it.
_SHARED_ROW_BYTES = 48 << 10
# Layer norm reads a row twice. The second time it is still in L1, if each resident block's row is this small.
_CACHED_ROW_BYTES = 10 << 10
# Combining threads' partial results costs as much as reading this many more elements.
_RESULT_ELEMENTS = 16


def reduction(call: Call) -> list[Kernel]:
    source, axes = largest(call), call.attributes.get("dim")
    if axes in (None, [], ()) or not source.shape:
        return [sweep(call, Family.REDUCTION)]
    along_rows = any(source.strides[axis] == 1 for axis in ([axes] if isinstance(axes, int) else axes))
    kernel = sweep(call, Family.REDUCTION, routine=Routine.ROW_REDUCTION if along_rows else Routine.COLUMN_REDUCTION)
    return [kernel._replace(elements=source.elements + _RESULT_ELEMENTS * call.outputs[0].elements)]


def _softmax(call: Call) -> list[Kernel]:
    kernels = [_softmax_kernel(call), *dense_copies(call.inputs[:1])]
    if call.name == "aten._softmax_backward_data":
        # On a GPU, the gradient is first multiplied by the output.
        kernels.append(sweep(call, Family.ELEMENTWISE))
    return kernels


def _softmax_kernel(call: Call) -> Kernel:
    source = call.inputs[0]
    flops_per_element = 4 if call.name == "aten._softmax_backward_data" else TRANSCENDENTAL_FLOPS
    kernel = sweep(call, Family.REDUCTION, flops_per_element, routine=Routine.COLUMN_REDUCTION)
    axis = call.attributes.get("dim")
    axis = -1 if axis is None else axis
    if not source.shape or math.prod(source.shape[axis:]) != source.shape[axis]:
        return kernel
    width = source.shape[axis]
    rows, row_bytes = source.elements // width, width * source.element_bytes
    if width <= _WARP_ROW_ELEMENTS and row_bytes <= _WARP_ROW_BYTES:
        return kernel._replace(routine=Routine.WARP_SOFTMAX, elements=rows * 2 ** math.ceil(math.log2(width)))
    rereads = 0 if row_bytes <= _SHARED_ROW_BYTES else 1 if "backward" in call.name else 2
    moved_bytes = kernel.moved_bytes + rereads * source.distinct_bytes
    return kernel._replace(routine=Routine.BLOCK_SOFTMAX, moved_bytes=moved_bytes, blocks=rows)


def _layer_norm(call: Call) -> list[Kernel]:
    """The weights' gradients take a pass of their own."""
    passes = 2 if call.name.endswith("_backward") and any(call.attributes["output_mask"][1:]) else 1
    kernel = sweep(call, Family.REDUCTION, _NORM_FLOPS, passes, passes, Routine.LAYER_NORM)
    source, width = call.inputs[0], math.prod(call.attributes["normalized_shape"])
    if width * source.element_bytes > _CACHED_ROW_BYTES:
        kernel = kernel._replace(moved_bytes=kernel.moved_bytes + source.distinct_bytes / passes)
    return [
        kernel._replace(elements=source.elements, blocks=source.elements / width / passes),
        *dense_copies(_like_first(call)),
    ]


def _group_norm(call: Call) -> list[Kernel]:
    """One block sums each group, or in the backward pass each channel. Then the result is applied."""
    per_sample = call.attributes["C" if call.name.endswith("_backward") else "group"]
    kernel = sweep(call, Family.REDUCTION, _NORM_FLOPS, reads=2, launches=2, routine=Routine.GROUP_NORM)
    return [kernel._replace(blocks=call.attributes["N"] * per_sample)]


def _batch_norm(call: Call) -> list[Kernel]:
    image = call.inputs[0]
    last = is_channels_last(image) or len(image.shape) == 2
    copies = dense_copies(_like_first(call), channels_last=last)
    if not call.attributes.get("training", "_no_" not in call.name):
        routine = Routine.FROZEN_NORM_LAST if last else Routine.FROZEN_NORM
        return [sweep(call, Family.ELEMENTWISE, 2, routine=routine), *copies]
    kernel = sweep(call, Family.BATCH_NORM, _NORM_FLOPS, reads=2)
    kernel = kernel._replace(elements=kernel.moved_bytes / image.element_bytes / 2)
    return [
        kernel._replace(routine=Routine.BATCH_NORM_LAST) if last else kernel._replace(blocks=image.shape[1]),
        *copies,
    ]


def _like_first(call: Call) -> list[Operand]:
    """A norm's input and, in the backward pass, the gradient."""
    return [each for each in call.inputs if each.shape == call.inputs[0].shape]


RULES = {
    **aten(
        """sum nansum mean prod max min amax amin aminmax argmax argmin any all var std var_mean std_mean norm
        linalg_vector_norm count_nonzero equal allclose trace _is_all_true _is_any_true cumsum cumprod
        cummax cummin dot vdot renorm mse_loss smooth_l1_loss huber_loss multi_margin_loss
        multi_margin_loss_backward""",
        reduction,
    ),
    **aten(
        "_softmax _safe_softmax _masked_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
        _softmax,
    ),
    **aten(
        "logsumexp logcumsumexp binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss",
        sweeping(Family.REDUCTION, TRANSCENDENTAL_FLOPS),
    ),
    **aten(
        """_weight_norm_interface _weight_norm_interface_backward batch_norm_stats batch_norm_elemt
        batch_norm_backward_reduce batch_norm_backward_elemt batch_norm_gather_stats_with_counts""",
        sweeping(Family.REDUCTION, _NORM_FLOPS),
    ),
    **aten("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward", _layer_norm),
    **aten("native_group_norm native_group_norm_backward", _group_norm),
    **aten(
        """cudnn_batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_with_update _batch_norm_no_update cudnn_batch_norm_backward native_batch_norm_backward
        batch_norm_backward""",
        _batch_norm,
    ),
}
