"""Matrix products: square, as layers make them, thin, unaligned and batched."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from dryfit.calibrate.kernels.case import Case, Operands, Target, dimensions
from dryfit.calibrate.timing import Work

# Rows, depth and columns, after any batch.
_SHAPES = (
    *((side, side, side) for side in (256, 512, 1024, 2048, 4096, 8192)),
    (8192, 768, 3072),
    (8192, 3072, 768),
    (768, 8192, 768),
    (4096, 4096, 11008),
    (4096, 768, 50257),
    (4096, 768, 50304),
    (1, 4096, 4096),
    (64, 4096, 4096),
    (96, 512, 64, 512),
    (96, 512, 512, 64),
)
_FIRST_WITH_FP8 = (8, 9)


def cases(target: Target) -> Iterator[Case]:
    for full, precision in itertools.product(_SHAPES, target.precisions("fp32", "tf32", "bf16", "fp16")):
        shape = [target.size(size, 8) for size in full]
        yield Case(dimensions(*shape), precision, partial(_multiply, shape))
    if target.device.type == "cuda" and torch.cuda.get_device_capability() >= _FIRST_WITH_FP8:
        for side in (target.size(full, 8) for full in (1024, 4096, 8192)):
            yield Case(f"{dimensions(side, side, side)} from fp8", "bf16", partial(_multiply_in_fp8, side))


def _multiply(shape: list[int], operands: Operands) -> Work:
    """The right-hand matrix is stored transposed, as a linear layer's weight is."""
    *batch, rows, depth, columns = shape
    left, right = operands.random(*batch, rows, depth), operands.random(*batch, columns, depth)
    return partial(torch.bmm if batch else torch.mm, left, right.mT)


def _multiply_in_fp8(side: int, operands: Operands) -> Work:
    left, right = (operands.random(side, side).to(torch.float8_e4m3fn) for _ in range(2))
    scale = torch.ones((), device=operands.device)
    return partial(torch._scaled_mm, left, right.mT, scale, scale, out_dtype=torch.bfloat16)
