"""What CUDA kernels and libraries allocate inside one call, which a dry run cannot see.

The rules follow torch's source, under aten/src/ATen/native. cuDNN's is closed, so its workspaces are inferred.
"""

import math
from collections.abc import Callable, Sequence

from dryfit.records.graph import Call, Operand

Rule = Callable[[Call], list[int]]

_INDEX_BYTES = 8
# Up to these, a kernel works in shared memory (cuda/Embedding.cu, cuda/Sort.cpp).
_MOST_UNSORTED_INDICES = 3072
_LONGEST_SORT_IN_PLACE = 4096
# cuda/EmbeddingBackwardKernel.cu
_ROWS_PER_THREAD = 10
_GATES_BY_RNN_MODE = (1, 1, 4, 3)


def scratch_bytes(call: Call) -> list[int]:
    """Each allocation, without which the call fails."""
    rule = _RULES.get(call.name.removeprefix("aten.").removesuffix("_"))
    return [*dense_copies(call), *(rule(call) if rule else ())]


def cudnn_workspace_bytes(call: Call) -> int:
    """On tensor cores, which want channels last: the image, filter and result in that layout.

    A 1 by 1 filter is a plain product in either layout. torch tries another algorithm if there is no room for a
    workspace (cudnn/Conv_v8.cpp).
    """
    image, weight, result = _convolved(call)
    if is_channels_last(image) or is_channels_last(weight) or weight.shape[1] == 1 < call.attributes["groups"]:
        return 0
    is_product = math.prod(weight.shape[2:]) == 1 and set(call.attributes["stride"]) == {1}
    return 0 if is_product else _bytes(image) + _bytes(weight) + _bytes(result)


def is_convolution(call: Call) -> bool:
    return call.name in ("aten.convolution", "aten.convolution_backward")


def is_channels_last(operand: Operand) -> bool:
    return len(operand.shape) > 3 and operand.strides[1] == 1 < operand.strides[-1]


def dense_copies(call: Call) -> list[int]:
    """Of the inputs that a kernel needs contiguous, on a CPU as on a GPU."""
    name = call.name.removeprefix("aten.")
    if name in _TAKE_ROWS:
        return [_bytes(each) for each in call.inputs if not _is_packed(each, range(len(each.shape)))]
    if name in _TAKE_MATRICES:
        return [_bytes(each) for each in call.inputs[-2:] if 1 not in each.strides[-2:] or _repeats_rows(each)]
    if name in _TAKE_IMAGES:
        images = [each for each in call.inputs if len(each.shape) > 2]
        last = any(is_channels_last(each) for each in images if each.name != "grad_output")
        return [_bytes(each) for each in images if not _is_packed(each, _image_axes(len(each.shape), last))]
    return []


def _bytes(operand: Operand) -> int:
    return operand.elements * operand.element_bytes


def _named(call: Call, name: str) -> Operand:
    return {operand.name: operand for operand in call.inputs}[name]


def _is_packed(operand: Operand, slowest_first: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(slowest_first):
        if operand.shape[axis] > 1 and operand.strides[axis] != step:
            return False
        step *= operand.shape[axis]
    return True


def _image_axes(rank: int, channels_last: bool) -> Sequence[int]:
    return (0, *range(2, rank), 1) if channels_last else range(rank)


def _repeats_rows(matrix: Operand) -> bool:
    return any(size > 1 and not stride for size, stride in zip(matrix.shape[-2:], matrix.strides[-2:], strict=True))


def _convolved(call: Call) -> tuple[Operand, Operand, Operand]:
    result = call.inputs[0] if call.name.endswith("_backward") else call.outputs[0]
    return _named(call, "input"), _named(call, "weight"), result


def _flash_backward(call: Call) -> list[int]:
    """The queries' gradient is summed in fp32. Grouped keys and values first get a gradient for every head."""
    query, key, value = (_named(call, name) for name in ("query", "key", "value"))
    batch, heads, length, width = query.shape
    rows = batch * heads * math.ceil(length / 128) * 128
    ungrouped = [_bytes(each) * heads // each.shape[1] for each in (key, value) if each.shape[1] != heads]
    gradient = _named(call, "grad_out")
    copies = [] if _is_packed(gradient, (0, 2, 1, 3)) else [_bytes(gradient)]
    return [*copies, 4 * rows, 4 * rows * math.ceil(width / 32) * 32, *ungrouped]


def _embedding_backward(call: Call) -> list[int]:
    """Indices are sorted, and the gradients of equal ones summed in fp32, some rows at a time."""
    indices, (rows, width) = _named(call, "indices").elements, call.outputs[0].shape
    if indices <= _MOST_UNSORTED_INDICES:
        return []
    partial_sums = indices // _ROWS_PER_THREAD + min(indices, rows)
    return [*[indices * _INDEX_BYTES] * 6, partial_sums * width * max(4, call.outputs[0].element_bytes)]


def _sort(call: Call) -> list[int]:
    """A radix sort keeps a second set of keys and of indices. Few rows are sorted as one, with their numbers."""
    keys = call.inputs[0]
    length = keys.shape[call.attributes["dim"]] if "dim" in call.attributes else keys.elements
    if length <= _LONGEST_SORT_IN_PLACE:
        return []
    rows = keys.elements // length
    elements = length if length >= 1_000_000 else keys.elements
    pairs = [elements * _INDEX_BYTES, elements * (keys.element_bytes + _INDEX_BYTES)]
    as_one = elements > length and rows < 128
    return [elements * _INDEX_BYTES, elements * keys.element_bytes, *pairs] if as_one else pairs


def _index_put(call: Call) -> list[int]:
    """To accumulate, flat indices are sorted with their positions, and the values made dense (cuda/Indexing.cu)."""
    _, *indices, values = call.inputs
    if not call.attributes["accumulate"]:
        return []
    copies = [] if _is_packed(values, range(len(values.shape))) else [_bytes(values)]
    return [*copies, *[max(each.elements for each in indices) * _INDEX_BYTES] * 6]


def _sum(call: Call) -> list[int]:
    """The input is first cast to the result's type, unless it goes from half precision to fp32 (ReduceOpsUtils.h)."""
    source, result = call.inputs[0], call.outputs[0]
    as_it_is = source.dtype == result.dtype or (source.dtype.endswith("float16") and result.dtype == "float32")
    return [] if as_it_is else [source.elements * result.element_bytes]


def _cudnn_rnn(call: Call) -> list[int]:
    """Assumed: the gates of one layer at every time step. A batch that comes first is transposed (cudnn/RNN.cpp)."""
    sequence, settings = _named(call, "input"), call.attributes
    units = sequence.elements // sequence.shape[-1] * settings["hidden_size"] * (1 + settings["bidirectional"])
    sequences = [each for each in call.inputs if each.name in ("input", "grad_output")]
    order = (1, 0, 2) if settings["batch_first"] and len(sequence.shape) == 3 else range(len(sequence.shape))
    copies = [_bytes(each) for each in sequences if not _is_packed(each, order)]
    return [*copies, units * _GATES_BY_RNN_MODE[settings["mode"]] * sequence.element_bytes]


_TAKE_ROWS = frozenset({
    "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm",
    "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward", "nll_loss_forward",
    "nll_loss2d_forward", "embedding_dense_backward", "cumsum", "topk",
})  # fmt: skip
_TAKE_MATRICES = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_TAKE_IMAGES = frozenset({
    "convolution", "convolution_backward", "cudnn_batch_norm_backward", "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward", "avg_pool2d", "avg_pool2d_backward",
})  # fmt: skip
_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention_backward": lambda call: [4 * _named(call, "query").elements],
        "embedding_dense_backward": _embedding_backward,
        "sort _unique2": _sort,
        "index_put _index_put_impl _unsafe_index_put": _index_put,
        "sum": _sum,
        "_cudnn_rnn _cudnn_rnn_backward": _cudnn_rnn,
    }.items()
    for name in names.split()
}
