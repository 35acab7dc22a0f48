"""Operators that TensorIterator runs: arithmetic, copies, fills and their list forms. Also random numbers."""

import math
from collections import Counter
from collections.abc import Sequence

from dryfit.predict.cpu_loops.loop import Code, Loop, Rule, aten, setup, stream, sweep, traffic_bytes, widest
from dryfit.records.graph import FUSED, Call, Operand

# `vectorized_loop` takes two vectors at a time, and what is left of a row one element at a time.
_UNROLLED_ELEMENTS = 16
# From ATen/cpu/vml.h, which hands these functions to MKL.
_VECTOR_MATH_GRAIN = 2048
_VECTOR_MATH = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin tan tanh"
_TRANSCENDENTAL = """exp2 expm1 log1p logit logaddexp atan2 sinh cosh sigmoid gelu silu mish softplus glu
    log_sigmoid_forward gelu_backward silu_backward mish_backward elu_backward softplus_backward
    log_sigmoid_backward binary_cross_entropy_with_logits"""
_CODES = {
    "sqrt": Code.ROOT,
    **dict.fromkeys(_VECTOR_MATH.split(), Code.VECTOR_MATH),
    **dict.fromkeys(_TRANSCENDENTAL.split(), Code.TRANSCENDENTAL),
    **dict.fromkeys(("elu", "celu", "lgamma", "digamma", "xlogy", "binary_cross_entropy"), Code.LIBM),
}
# Inductor's `cpp.min_chunk_size`: the least that it gives a thread.
_GENERATED_GRAIN = 512
# Generated code keeps its values in registers, and so does several steps in the time of one pass.
_STEPS_PER_PASS = 4
# torch multiplies or takes a root for these exponents, and calls `pow` for any other.
_PLAIN_EXPONENTS = (0, 1, 2, 3, -2, -1, -0.5, 0.5)


def pointwise(call: Call) -> list[Loop]:
    result, code = widest(call), _code(call)
    elements, moved_bytes = result.elements, traffic_bytes(call)
    if code in (Code.VECTOR_MATH, Code.ROOT):
        return [sweep(code, elements, moved_bytes, tasks=math.ceil(elements / _VECTOR_MATH_GRAIN))]
    row, vectorised = _innermost_run(result, call.inputs + call.outputs)
    has_masks = any(operand.element_bytes == 1 and operand.elements > 1 for operand in call.inputs + call.outputs)
    scalar_share = row % _UNROLLED_ELEMENTS / row if vectorised and not has_masks else 1
    main = sweep(code, elements, moved_bytes)
    return [main, Loop(Code.SCALAR, scalar_share * elements, main.tasks), Loop(Code.ROW, elements / row, main.tasks)]


def _gelu(call: Call) -> list[Loop]:
    """oneDNN takes the exact form."""
    return [*pointwise(call), Loop(Code.ONEDNN_SETUP, 1 / 2 if call.attributes["approximate"] == "none" else 0)]


def _code(call: Call) -> Code:
    function = call.name.removeprefix("aten.").removeprefix("_foreach_").removesuffix("_")
    if function == "pow" and call.attributes.get("exponent") not in _PLAIN_EXPONENTS:
        return Code.VECTOR_MATH
    return _CODES.get(function, Code.ARITHMETIC)


def _innermost_run(result: Operand, operands: Sequence[Operand]) -> tuple[int, bool]:
    """The length of the inner loop once axes are merged, and whether every operand is dense or constant along it."""
    axes = [axis for axis in range(-len(result.shape), 0) if result.shape[axis] > 1]
    if not axes:
        return 1, True
    axes.sort(key=lambda axis: result.strides[axis] or math.inf)
    inner = [_stride(operand, axes[0]) for operand in operands]
    run = 1
    for axis in axes:
        if any(_stride(operand, axis) != run * first for operand, first in zip(operands, inner, strict=True)):
            break
        run *= result.shape[axis]
    return run, max(inner) <= 1


def _stride(operand: Operand, axis: int) -> int:
    return operand.strides[axis] if -axis <= len(operand.shape) and operand.shape[axis] > 1 else 0


def over_lists(call: Call) -> list[Loop]:
    """A CPU has no foreach kernels: it calls the plain operator on each member in turn."""
    return _for_each_member(call, _code(call))


def _fused_optimizer(call: Call) -> list[Loop]:
    return _for_each_member(call, Code.ARITHMETIC if "sgd" in call.name else Code.TRANSCENDENTAL)


def _for_each_member(call: Call, code: Code) -> list[Loop]:
    members = [operand.elements for operand in call.inputs if operand.name == call.inputs[0].name]
    bytes_per_element = traffic_bytes(call) / max(sum(members), 1)
    sweeps = (sweep(code, size, size * bytes_per_element).times(count) for size, count in Counter(members).items())
    return [setup(len(members)), *sweeps]


def _generated(call: Call) -> list[Loop]:
    work = call.attributes
    tasks = widest(call).elements / _GENERATED_GRAIN
    main = Loop(Code.ARITHMETIC, work["steps"] / _STEPS_PER_PASS, tasks, traffic_bytes(call), 1)
    # Generated code draws from a counter, so that every thread can.
    drawing = Loop(Code.RANDOM, call.outputs[0].elements if work["pattern"] == "random" else 0, main.tasks)
    return [main, Loop(Code.TRANSCENDENTAL, work["transcendentals"], main.tasks), drawing]


def _fill(call: Call) -> list[Loop]:
    return [stream(widest(call), visits=1)]


def _concatenate(call: Call) -> list[Loop]:
    return [stream(call.outputs[0], visits=2)]


def _embed_in_zeros(call: Call) -> list[Loop]:
    return [setup(2), stream(call.outputs[0], visits=1), stream(call.inputs[0], visits=2)]


def draws(count: float, per_element: int = 1) -> Loop:
    """One thread makes them all, under the generator's lock. A double takes two draws."""
    return Loop(Code.RANDOM, per_element * count)


def _drawing(per_element: int) -> Rule:
    return lambda call: [draws(widest(call).elements, per_element)]


def dropout(elements: float, element_bytes: int) -> list[Loop]:
    """What a GPU does in one kernel: draw a mask, scale it, and multiply by it."""
    return [setup(3), draws(elements, 2), sweep(Code.ARITHMETIC, elements, 6 * elements * element_bytes, passes=2)]


RULES: dict[str, Rule] = {
    FUSED: _generated,
    **aten(" ".join(_CODES), pointwise),
    **aten(
        """_to_copy copy clone lift_fresh_copy masked_fill where floor_divide rsub pow hardswish hardswish_backward
        hardsigmoid_backward hardtanh_backward leaky_relu_backward glu_backward _prelu_kernel _prelu_kernel_backward
        mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward abs eq ne ge gt le lt threshold""",
        pointwise,
    ),
    **aten("native_dropout_backward", lambda call: [stream(call.outputs[0], visits=3)]),
    **aten(
        """fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor arange
        linspace eye""",
        _fill,
    ),
    **aten("gelu gelu_backward", _gelu),
    **aten("cat stack", _concatenate),
    **aten("constant_pad_nd slice_backward select_backward diagonal_backward", _embed_in_zeros),
    **aten("uniform normal rand randn rand_like randn_like random randint randint_like", _drawing(1)),
    **aten("bernoulli exponential cauchy geometric log_normal poisson", _drawing(2)),
    **aten("native_dropout", lambda call: dropout(call.inputs[0].elements, call.inputs[0].element_bytes)),
    **aten("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", _fused_optimizer),
    **aten("_amp_foreach_non_finite_check_and_unscale", over_lists),
}
