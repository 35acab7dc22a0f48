"""Which operators Inductor writes loops for, and what each costs. Any other stays a call to a library.

The lists follow torch/_inductor/lowering.py and decomposition.py, and ``get_default_op_list`` in
torch/_functorch/partitioners.py.
"""

from dryfit.records.graph import Call


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FILLS = _names(
    """fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor arange
    linspace eye"""
)
"""They read nothing of the tensor that gives them their shape."""

RANDOM = _names("bernoulli uniform normal rand randn randint rand_like randn_like randint_like")

_UNTAGGED_POINTWISE = _names(
    """_to_copy clone copy lift_fresh_copy masked_fill where floor_divide rsub hardswish hardswish_backward
    hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward _prelu_kernel
    threshold abs eq ne ge gt le lt tril triu gelu gelu_backward silu mish mish_backward elu elu_backward celu
    softplus softplus_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    binary_cross_entropy_backward native_dropout_backward __and__ __or__ __lshift__ __rshift__"""
)

SELF_GATED = _names("silu gelu mish hardswish")
"""They decompose into the input times a function of it."""

MOVES = _names(
    """constant_pad_nd slice_backward select_backward slice_scatter select_scatter roll flip repeat pixel_shuffle
    pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d im2col glu glu_backward"""
)
"""Pointwise, but for the place that each element is read from."""

GATHERS = _names("embedding index _unsafe_index index_select gather")

WINDOWS = _names(
    """avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d upsample_bilinear2d
    upsample_bicubic2d upsample_linear1d upsample_trilinear3d upsample_nearest2d_backward"""
)

_UNTAGGED_REDUCTIONS = _names(
    "sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean linalg_vector_norm logsumexp"
)

TRANSCENDENTAL = _names(
    """exp exp2 expm1 log log2 log10 log1p logit sin cos tan atan atan2 sinh cosh tanh sigmoid erf erfc erfinv gelu
    silu mish elu celu softplus glu gelu_backward silu_backward mish_backward elu_backward softplus_backward
    glu_backward logsumexp"""
)

STEPS = {
    **dict.fromkeys(_names("hardtanh leaky_relu sigmoid_backward tanh_backward native_dropout_backward lerp"), 3),
    **dict.fromkeys(_names("silu mish elu softplus hardsigmoid hardswish hardtanh_backward"), 5),
    **dict.fromkeys(_names("gelu silu_backward hardswish_backward"), 8),
    **dict.fromkeys(_names("gelu_backward mish_backward"), 16),
    **dict.fromkeys(_names("upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"), 32),
}
"""About how many operations a composite decomposes into, constants included."""

NEVER_RECOMPUTED = _names("embedding constant_pad_nd slice_scatter select_scatter flip repeat")


def short_name(call: Call) -> str:
    """``add`` for ``aten.add`` and ``aten.add_``. Other namespaces keep their prefix, and so match nothing."""
    name = call.name.removeprefix("aten.")
    return name if name.endswith("__") else name.removesuffix("_")


def carries_data(call: Call) -> bool:
    """Views do not, as their operands name the same buffer. A cast that widening made free still links two."""
    return call.kind != "view" or call.name == "aten._to_copy"


def is_pointwise(call: Call) -> bool:
    name = short_name(call)
    listed = name in _UNTAGGED_POINTWISE or name in FILLS or name in RANDOM
    return (call.kind == "pointwise" or listed) and len(call.outputs) == 1 and can_be_generated(call)


def is_reduction(call: Call) -> bool:
    return (call.kind == "reduction" or short_name(call) in _UNTAGGED_REDUCTIONS) and len(call.inputs) == 1


def can_be_generated(call: Call) -> bool:
    """Inductor falls back on eager kernels for complex numbers, sparse tensors and other libraries' operators."""
    operands = call.inputs + call.outputs
    return call.name.startswith("aten.") and not any(each.dtype.startswith("complex") for each in operands)
