"""Fused attention, which never writes the matrix of scores to memory."""

import math
from typing import Any

from dryfit.predict.kernels.kernel import Family, Gradient, Kernel, Product, Rule, argument, aten, multiply, total_bytes
from dryfit.records.graph import Call, Operand

# The backward pass recomputes the scores and then makes four products, where the forward pass makes two.
_BACKWARD_WORK = 5 / 2
# Kernels skip masked scores a whole block at a time.
_BLOCK = 64


def _attention(family: Family) -> Rule:
    def rule(call: Call) -> list[Kernel]:
        query, key, value = (argument(call, name) for name in ("query", "key", "value"))
        *heads, queries, width = query.shape
        keys = _keys_per_query(queries, key.shape[-2], call.attributes)
        product = Product(queries, keys, width + value.shape[-1], math.prod(heads))
        if queries == 1 and len(heads) == 2:
            # In decoding, the heads that share their keys are taken as one block of queries.
            product = product._replace(rows=heads[1] / key.shape[1], batch=heads[0] * key.shape[1])
        kernel = Kernel(family, query.dtype, total_bytes(call.inputs + call.outputs), product.flops, 1, product)
        kernel = kernel._replace(prefers_cudnn=bool(call.attributes.get("cudnn_preferred")))
        if 2 * queries < key.shape[-2]:
            kernel = kernel._replace(cold_bytes=total_bytes((key, value)))
        return _backward(kernel, query) if call.name.endswith("_backward") else [kernel]

    return rule


def _keys_per_query(queries: int, keys: int, attributes: dict[str, Any]) -> float:
    """The mean. A causal mask lets query i see keys 0 to i, and the dry run counts for any other."""
    if "keys_per_query" in attributes:
        return min(float(attributes["keys_per_query"]) + _BLOCK / 2, keys)
    if not attributes.get("is_causal") or not queries:
        return keys
    diagonal = min(queries, keys)
    visible = (diagonal * (diagonal + _BLOCK) / 2 + (queries - diagonal) * keys) / queries
    return min(visible, keys)


def _backward(kernel: Kernel, query: Operand) -> list[Kernel]:
    """The queries' gradient is summed in an fp32 buffer, which one kernel clears and another converts."""
    accumulator_bytes = 4 * query.elements
    return [
        kernel._replace(flops=kernel.flops * _BACKWARD_WORK, gradient=Gradient.OF_INPUT),
        Kernel(Family.ELEMENTWISE, query.dtype, accumulator_bytes + query.distinct_bytes, launches=2),
    ]


def _attention_block(call: Call) -> list[Kernel]:
    """The fast path that ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer`` take in evaluation."""
    source = call.inputs[0]
    *batch, length, width = source.shape
    tokens = source.elements // width
    weights = [operand for operand in call.inputs if "weight" in operand.name and len(operand.shape) == 2]
    scores = Product(length, length, 2 * width, math.prod(batch))
    return [
        Kernel(Family.EFFICIENT_ATTENTION, source.dtype, 4 * source.distinct_bytes, scores.flops, 1, scores),
        *(multiply(Product(tokens, *weight.shape), source) for weight in weights),
    ]


def _both_ways(name: str, family: Family) -> dict[str, Rule]:
    return aten(f"_scaled_dot_product_{name} _scaled_dot_product_{name}_backward", _attention(family))


RULES = {
    **_both_ways("flash_attention", Family.FLASH_ATTENTION),
    **_both_ways("flash_attention_for_cpu", Family.FLASH_ATTENTION),
    **_both_ways("efficient_attention", Family.EFFICIENT_ATTENTION),
    **_both_ways("cudnn_attention", Family.CUDNN_ATTENTION),
    **aten("_native_multi_head_attention _transformer_encoder_layer_fwd", _attention_block),
}
