"""The scratch memory that oneDNN holds while one of its CPU kernels runs, as the profiler shows it."""

import math

from dryfit.predict.memory_scratch import is_channels_last
from dryfit.records.graph import Call

# Wide depthwise filters have no direct kernel in channels_last. Their gradient is summed in this many copies.
_DEPTHWISE_GRADIENT_COPIES = 256


def scratch_bytes(call: Call) -> int:
    rule = _RULES.get(call.name)
    return rule(call) if rule else 0


def _lstm(call: Call) -> int:
    """The gates at every time step, and the two matrices in a packed layout. Backward packs their gradients too."""
    sequence, *matrices = call.inputs[:3]
    gate_bytes: int = 4 * call.attributes["hidden_size"] * 4
    packed_bytes = sum(each.distinct_bytes for each in matrices) * (2 if call.name.endswith("_backward") else 1)
    return sequence.elements // sequence.shape[-1] * gate_bytes + packed_bytes


def _convolution(call: Call) -> int:
    image, weight, *_ = call.inputs
    if is_channels_last(call.outputs[0]):
        return weight.distinct_bytes
    # The operands are copied into a blocked layout, and then the result is copied out of it.
    return max(image.distinct_bytes + weight.distinct_bytes, call.outputs[0].distinct_bytes)


def _convolution_backward(call: Call) -> int:
    gradient, image, weight = call.inputs
    if not is_channels_last(image):
        return max(gradient.distinct_bytes + image.distinct_bytes, weight.distinct_bytes)
    is_wide_depthwise = weight.shape[1] == 1 and math.prod(weight.shape[2:]) > 9
    return weight.distinct_bytes * (_DEPTHWISE_GRADIENT_COPIES if is_wide_depthwise else 2)


_RULES = {
    "aten.mkldnn_rnn_layer": _lstm,
    "aten.mkldnn_rnn_layer_backward": _lstm,
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
}
