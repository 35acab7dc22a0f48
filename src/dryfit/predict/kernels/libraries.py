"""The kernels of bitsandbytes and Triton. flash-attn's attention is recorded as torch's own."""

from dryfit.predict.kernels.kernel import Family, Kernel, Product, Rule, argument, largest, sweeping, total_bytes
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Call

# A table look-up and a scaling.
_UNPACKING_FLOPS = 2
# A search for the nearest code, after finding the block's largest value.
_PACKING_FLOPS = 10


def _custom(call: Call) -> list[Kernel]:
    """One pass over each tensor. Products are shaped as if they made the largest tensor written."""
    moved_bytes = total_bytes(call.inputs) + total_bytes([each for each in call.inputs if each.name == "updated"])
    if not (depth := call.attributes["depth"]):
        widest = largest(call)
        return [Kernel(Family.ELEMENTWISE, widest.dtype, moved_bytes, widest.elements, routine=Routine.GENERATED)]
    result = max((each for each in call.inputs if each.written), key=lambda each: each.elements)
    factors = [each for each in call.inputs if "float" in each.dtype and not each.written] or [result]
    product = Product(result.elements / result.shape[-1], result.shape[-1], depth)
    dtype = max(factors, key=lambda each: each.elements).dtype
    return [Kernel(Family.MATMUL, dtype, moved_bytes, product.flops, product=product)]


def _quantised_product(call: Call) -> list[Kernel]:
    """The weights are read as they are stored."""
    inputs, weights = argument(call, "A"), argument(call, "B")
    columns, depth = call.attributes.get("shapeB") or weights.shape
    product = Product(inputs.elements / depth, columns, depth)
    kernel = Kernel(Family.MATMUL, inputs.dtype, total_bytes(call.inputs + call.outputs), product.flops, 1, product)
    return [kernel._replace(cold_bytes=weights.distinct_bytes)]


def _bitsandbytes(names: str, rule: Rule) -> dict[str, Rule]:
    return {f"bitsandbytes.{name}": rule for name in names.split()}


RULES: dict[str, Rule] = {
    "dryfit.custom_kernel": _custom,
    "dryfit.managed_memory": lambda _call: [],
    **_bitsandbytes("gemm_4bit gemv_4bit int8_linear_matmul", _quantised_product),
    **_bitsandbytes(
        "dequantize_4bit dequantize_blockwise int8_mm_dequant", sweeping(Family.ELEMENTWISE, _UNPACKING_FLOPS)
    ),
    **_bitsandbytes(
        "quantize_4bit quantize_blockwise int8_vectorwise_quant", sweeping(Family.REDUCTION, _PACKING_FLOPS)
    ),
}
