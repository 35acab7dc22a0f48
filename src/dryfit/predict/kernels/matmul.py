"""Matrix products: plain, batched, scaled and grouped."""

import math

from dryfit.predict.kernels.kernel import Family, Kernel, Product, Rule, argument, aten, multiply, sweeping
from dryfit.records.graph import Call


def _product_of(left_name: str, right_name: str) -> Rule:
    def rule(call: Call) -> list[Kernel]:
        left, right = argument(call, left_name), argument(call, right_name)
        *batch, rows, depth = left.shape
        return [_whole_call(call, Product(rows, right.shape[-1], depth, math.prod(batch)), left.dtype)]

    return rule


def _grouped(call: Call) -> list[Kernel]:
    """Experts are taken to get equal shares of the axis that ``offs`` cuts."""
    left, right = call.inputs[:2]
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    match len(left.shape), len(right.shape):
        case 3, 3:
            product = Product(rows, columns, depth, left.shape[0])
        case 2, 3:
            product = Product(rows / right.shape[0], columns, depth, right.shape[0])
        case 3, 2:
            product = Product(rows, columns / left.shape[0], depth, left.shape[0])
        case _:
            groups = argument(call, "offs").elements
            product = Product(rows, columns, depth / groups, groups)
    return [_whole_call(call, product, left.dtype)]


def _whole_call(call: Call, product: Product, dtype: str) -> Kernel:
    if dtype.startswith("complex"):
        product = product._replace(depth=4 * product.depth)
    moved_bytes = sum(operand.distinct_bytes for operand in call.inputs + call.outputs)
    matrices = [operand for operand in call.inputs + call.outputs if min(operand.shape[-2:], default=0) > 1]
    row_bytes = [max(matrix.strides[-2:]) * matrix.element_bytes for matrix in matrices if len(matrix.shape) > 1]
    # The second matrix of a layer is its weight, or an activation saved long ago.
    second = next((operand for operand in call.inputs if operand.name == "mat2"), None)
    cold_bytes = second.distinct_bytes if second and call.name != "aten.bmm" else 0
    kernel = Kernel(Family.MATMUL, dtype, moved_bytes, product.flops, product=product)
    return kernel._replace(alignment_bytes=math.gcd(16, *row_bytes), cold_bytes=cold_bytes)


def _distances(call: Call) -> list[Kernel]:
    left, right = argument(call, "x1"), argument(call, "x2")
    *batch, rows, depth = left.shape
    return [multiply(Product(rows, right.shape[-2], depth, math.prod(batch)), left)]


RULES = {
    **aten("mm bmm _scaled_mm _scaled_mm_v2 _int_mm", _product_of("self", "mat2")),
    **aten("addmm _addmm_activation", _product_of("mat1", "mat2")),
    **aten("baddbmm addbmm", _product_of("batch1", "batch2")),
    **aten("_grouped_mm _scaled_grouped_mm", _grouped),
    **aten("mv addmv addr", sweeping(Family.REDUCTION, 2)),
    **aten("_euclidean_dist _cdist_forward _cdist_backward", _distances),
}
