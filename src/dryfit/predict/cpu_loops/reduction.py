"""Reductions, norms and softmaxes."""

import math

from dryfit.predict.cpu_loops.loop import (
    Code,
    Loop,
    Rule,
    aten,
    is_channels_last,
    setup,
    sweep,
    traffic_bytes,
    widest,
)
from dryfit.records.graph import Call, Operand

# Adding up a vector's lanes and finishing a row's statistics cost about as much as starting this many rows.
_ROW_STARTS = 4


def reduction(call: Call) -> list[Loop]:
    source = widest(call)
    main = sweep(Code.ARITHMETIC, source.elements, traffic_bytes(call))
    results = call.outputs[0].elements if call.outputs else 1
    return [setup(), main, Loop(Code.ROW, min(results, source.elements / source.shape[-1]), main.tasks)]


def _reducing(code: Code, passes: float = 1) -> Rule:
    return lambda call: [setup(), sweep(code, widest(call).elements, traffic_bytes(call), passes)]


def over_rows(code: Code, rows: float, width: float, moved_bytes: float, passes: float = 1) -> list[Loop]:
    """A thread takes whole rows, and each stays in its cache between passes."""
    return [sweep(code, rows * width, moved_bytes, passes, tasks=rows), Loop(Code.ROW, _ROW_STARTS * rows, rows)]


def _softmax(code: Code, passes: float = 1) -> Rule:
    def rule(call: Call) -> list[Loop]:
        scores = call.inputs[0]
        width = scores.shape[call.attributes.get("dim", -1)]
        return over_rows(code, scores.elements / width, width, traffic_bytes(call), passes)

    return rule


def safe_softmax(rows: float, width: float, element_bytes: int) -> list[Loop]:
    """A softmax, then a search for rows that were masked whole, which are set to zero."""
    size_bytes = rows * width * element_bytes
    softmax = over_rows(Code.TRANSCENDENTAL, rows, width, 2 * size_bytes)
    return [setup(4), *softmax, sweep(Code.SCALAR, rows * width, 3 * size_bytes, passes=2)]


def _safe_softmax(call: Call) -> list[Loop]:
    scores = call.inputs[0]
    return safe_softmax(scores.elements / scores.shape[-1], scores.shape[-1], scores.element_bytes)


def _row_norm(call: Call) -> list[Loop]:
    source, settings = call.inputs[0], call.attributes
    if "group" in settings:
        rows = settings["N"] * settings["group"]
    else:
        rows = source.elements / math.prod(settings["normalized_shape"])
    passes = 2 if call.name.endswith("_backward") else 1
    return [setup(2 * passes), *over_rows(Code.NORM, rows, source.elements / rows, traffic_bytes(call), passes)]


def _rms_norm(call: Call) -> list[Loop]:
    """A CPU composes it of plain operators, and autograd differentiates each."""
    source, operators = call.inputs[0], 9 if call.name.endswith("_backward") else 4
    each = sweep(Code.ARITHMETIC, source.elements, 2 * source.distinct_bytes)
    return [setup(2 * operators), each.times(operators)]


def _batch_norm(call: Call) -> list[Loop]:
    """In training, a pass for the statistics, which has scalar code only for channels-first images."""
    image = call.inputs[0]
    applying = [setup(3), *_over_planes(Code.ARITHMETIC, image, traffic_bytes(call))]
    if not call.attributes.get("training", "_no_" not in call.name):
        return applying
    code = Code.NORM if _has_channels_innermost(image) else Code.STATISTICS
    return [setup(3), *applying, *_over_planes(code, image, image.distinct_bytes)]


def _batch_norm_backward(call: Call) -> list[Loop]:
    return [setup(8), *_over_planes(Code.NORM, call.inputs[0], traffic_bytes(call), passes=2)]


def _over_planes(code: Code, image: Operand, moved_bytes: float, passes: float = 1) -> list[Loop]:
    width = image.shape[1] if _has_channels_innermost(image) else math.prod(image.shape[2:])
    rows = image.elements / width
    return [sweep(code, image.elements, moved_bytes, passes, image.shape[1]), Loop(Code.ROW, passes * rows, rows)]


def _has_channels_innermost(image: Operand) -> bool:
    return is_channels_last(image) or math.prod(image.shape[2:]) == 1


RULES: dict[str, Rule] = {
    **aten("sum nansum mean prod max min amax amin aminmax any all norm linalg_vector_norm dot", reduction),
    **aten("argmax argmin cumsum cumprod cummax cummin count_nonzero", _reducing(Code.SCALAR)),
    **aten("var std var_mean std_mean", _reducing(Code.STATISTICS, 3)),
    **aten("logsumexp", _reducing(Code.VECTOR_MATH)),
    **aten("_softmax _log_softmax _masked_softmax _log_softmax_backward_data", _softmax(Code.TRANSCENDENTAL)),
    **aten("_softmax_backward_data", _softmax(Code.ARITHMETIC, 2)),
    **aten("_safe_softmax", _safe_softmax),
    **aten("native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward", _row_norm),
    **aten("_fused_rms_norm _fused_rms_norm_backward", _rms_norm),
    **aten(
        """cudnn_batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_with_update _batch_norm_no_update""",
        _batch_norm,
    ),
    **aten("cudnn_batch_norm_backward native_batch_norm_backward batch_norm_backward", _batch_norm_backward),
}
