"""Matrix products, and the attention and recurrent layers that are built of them."""

import math

from dryfit.predict.cpu_loops.loop import GRAIN, Code, Loop, Rule, aten, fresh_pages, named, setup, stream, sweep
from dryfit.predict.cpu_loops.pointwise import dropout
from dryfit.predict.cpu_loops.reduction import over_rows, safe_softmax
from dryfit.predict.kernels.kernel import Product
from dryfit.records.graph import Call, Operand

# The libraries give a thread some microseconds of work at least.
_GRAIN_FLOPS = 5e5
# The side of the register tile, to which a product's edges are padded.
_TILE = 8
# From `use_mkldnn_bf16_matmul` in ATen's mkldnn/Matmul.cpp.
_MOST_PLAIN_VOLUME = 16**3
# From FlashAttentionKernel.cpp: the keys in a block, and the queries in one by the least length that gets so many.
_KEY_BLOCK = 512
_QUERY_BLOCKS = ((768, 256), (192, 64), (0, 32))
# By ``mode``, which is cudnnRNNMode_t: ReLU, tanh, LSTM, GRU.
_GATES = (1, 1, 4, 3)
_LSTM = 2
# Any other cell is composed of about this many operators for each gate, views included.
_OPERATORS_PER_GATE = 8


def multiply(product: Product, like: Operand, code: Code = Code.BLAS) -> list[Loop]:
    """The operands are packed into panels, unless one is a vector. oneDNN takes half precision, unless it is tiny."""
    rows, columns, depth, batch = product
    tasks = max(product.flops / _GRAIN_FLOPS, product.elements / GRAIN, 1)
    moved_bytes = product.elements * like.element_bytes
    by_onednn = like.element_bytes <= 2 and rows * columns * depth * batch > _MOST_PLAIN_VOLUME
    starting = Loop(Code.MATMUL_SETUP if by_onednn else Code.BLAS_SETUP, 1)
    if code is Code.BLAS and batch == 1 and not by_onednn and (side := min(rows, columns)) < _TILE:
        passes = min(side, 2)
        return [starting, Loop(Code.THIN_PRODUCT, passes * product.elements, tasks, moved_bytes, 1)]
    flops = 2 * batch * depth * math.prod(_TILE * math.ceil(side / _TILE) for side in (rows, columns))
    return [
        starting,
        Loop(code, flops, tasks, 0, 1, like.dtype),
        Loop(Code.PACKING, moved_bytes / 4, tasks, moved_bytes),
    ]


def _product_of(left_name: str, right_name: str) -> Rule:
    def rule(call: Call) -> list[Loop]:
        operands = named(call)
        left, right = operands[left_name], operands[right_name]
        *batch, rows, depth = left.shape
        loops = multiply(Product(rows, right.shape[-1], depth, math.prod(batch)), left)
        # A bias is copied into the result before the product is added to it.
        return loops if left_name == "self" else [stream(call.outputs[0], visits=1), *loops]

    return rule


def _attention(call: Call) -> list[Loop]:
    """Whichever kernel a GPU would use, a CPU has its own, and unfused operators where there is dropout."""
    operands, backward = named(call), call.name.endswith("_backward")
    query, key = operands["query"], operands["key"]
    *heads, queries, width = query.shape
    scores = Product(queries, key.shape[-2], width, math.prod(heads))
    if call.attributes.get("dropout_p"):
        return _unfused_attention(scores, query, backward)
    return _blocked_attention(scores, query, backward, bool(call.attributes.get("is_causal")))


def _blocked_attention(scores: Product, like: Operand, backward: bool, causal: bool) -> list[Loop]:
    """A thread takes a block of queries, or in the backward pass a whole head, and multiplies on its own."""
    queries, keys, width, heads = scores
    rows = min(next(size for least, size in _QUERY_BLOCKS if queries >= least), queries)
    columns = min(keys, _KEY_BLOCK)
    visible = min((min(queries, keys) + columns) / 2, keys) if causal else keys
    blocks = heads * queries / rows * visible / columns
    products = [loop.times(5 if backward else 2) for loop in multiply(Product(rows, columns, width), like)]
    block = [*products, *over_rows(Code.TRANSCENDENTAL, rows, columns, 0)]
    tasks = heads if backward else heads * math.ceil(queries / rows)
    in_cache = (Loop(loop.code, blocks * loop.operations, tasks, dtype=loop.dtype) for loop in block)
    return [setup(6), stream(like, visits=8 if backward else 4), *in_cache]


def _unfused_attention(scores: Product, like: Operand, backward: bool) -> list[Loop]:
    rows, keys = scores.batch * scores.rows, scores.columns
    size_bytes = rows * keys * like.element_bytes
    products = [loop.times(4 if backward else 2) for loop in multiply(scores, like)]
    if backward:
        between = [setup(12), sweep(Code.ARITHMETIC, rows * keys, 6 * size_bytes, passes=3)]
    else:
        between = [*safe_softmax(rows, keys, like.element_bytes), *dropout(rows * keys, like.element_bytes)]
    return [setup(12), *products, *between, *fresh_pages(*[size_bytes] * (3 if backward else 4))]


def _attention_block(call: Call) -> list[Loop]:
    """The fast path that ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer`` take in evaluation."""
    source = call.inputs[0]
    *batch, length, width = source.shape
    heads = call.attributes.get("num_heads") or call.attributes["num_head"]
    scores = Product(length, length, width / heads, heads * math.prod(batch))
    weights = [operand for operand in call.inputs if "weight" in operand.name and len(operand.shape) == 2]
    layers = [Product(source.elements / width, *weight.shape) for weight in weights]
    products = [loop for product in (scores, scores, *layers) for loop in multiply(product, source)]
    rows = scores.batch * length
    softmax = over_rows(Code.TRANSCENDENTAL, rows, length, 2 * rows * length * source.element_bytes)
    return [setup(20), *products, *softmax, stream(source, visits=2).times(4 * len(weights))]


def _recurrent_layer(call: Call, steps: int, input_width: int) -> list[Loop]:
    """One direction of one layer: a product for all the inputs, then a small one and a cell for each time step."""
    source, mode, hidden = named(call)["input"], call.attributes["mode"], call.attributes["hidden_size"]
    tokens, gates = source.elements / source.shape[-1], _GATES[mode] * hidden
    code = Code.RECURRENT if mode == _LSTM else Code.BLAS
    cell = sweep(Code.TRANSCENDENTAL, tokens / steps * gates, 0, tasks=tokens / steps if mode == _LSTM else 1)
    composing = Loop(Code.ONEDNN_SETUP, 1) if mode == _LSTM else setup(steps * _OPERATORS_PER_GATE * _GATES[mode])
    step = multiply(Product(tokens / steps, gates, hidden), source, code)
    if mode == _LSTM:
        # oneDNN packs the weights once for all the steps.
        step = [loop for loop in step if loop.code is not Code.PACKING]
        step.append(Loop(Code.WEIGHT_REORDER, gates * (hidden + input_width) / steps, gates))
    products = [*multiply(Product(tokens, gates, input_width), source, code), *(loop.times(steps) for loop in step)]
    passes = 2 if call.name.endswith("_backward") else 1
    return [*(loop.times(passes) for loop in (composing, *products)), cell.times(steps)]


def _onednn_layer(call: Call) -> list[Loop]:
    # torch has put time first by now, and makes a call for each layer and direction, whatever the flags say.
    steps, *_, width = named(call)["input"].shape
    return _recurrent_layer(call, steps, width)


def _cudnn_stack(call: Call) -> list[Loop]:
    source, settings = named(call)["input"], call.attributes
    steps = len(settings.get("batch_sizes") or ()) or source.shape[1 if settings["batch_first"] else 0]
    directions = 2 if settings["bidirectional"] else 1
    widths = [source.shape[-1], *[directions * settings["hidden_size"]] * (settings["num_layers"] - 1)]
    return [loop.times(directions) for width in widths for loop in _recurrent_layer(call, steps, width)]


RULES: dict[str, Rule] = {
    **aten("mm bmm", _product_of("self", "mat2")),
    **aten("addmm _addmm_activation", _product_of("mat1", "mat2")),
    **aten("baddbmm addbmm", _product_of("batch1", "batch2")),
    **{
        f"aten._scaled_dot_product_{kernel}{direction}": _attention
        for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
        for direction in ("", "_backward")
    },
    **aten("_native_multi_head_attention _transformer_encoder_layer_fwd", _attention_block),
    **aten("mkldnn_rnn_layer mkldnn_rnn_layer_backward", _onednn_layer),
    **aten("_cudnn_rnn _cudnn_rnn_backward", _cudnn_stack),
}
