"""The calibration's probes. Each is named after the factor that it measures, and is limited by that alone."""

from collections.abc import Callable, Iterator
from functools import partial

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from dryfit.calibrate.kernels.case import Case, Operands, Target
from dryfit.calibrate.timing import Work

_MIB_ELEMENTS = 1 << 18
# Beyond this many threads the operands stop growing, so that making them stays quick.
_MOST_SCALE = 32


def of_cpu(threads: int) -> Iterator[Case]:
    """Every thread gets a like share of the work however many there are."""
    scale = min(threads, _MOST_SCALE)
    side = 128 * round(5 * threads ** (1 / 3))
    beyond_caches = min(max(128, 24 * scale) << 20, psutil.virtual_memory().available // 8) // 4
    yield Case("host", "fp32", _tiny_training_step)
    if threads > 1:
        yield Case("fork", "fp32", partial(_row_for_each, threads))
    yield Case("vector", "fp32", partial(_in_place, Tensor.sigmoid_, threads * _MIB_ELEMENTS // 2))
    yield Case("vector_math", "fp32", partial(_in_place, Tensor.erf_, threads * _MIB_ELEMENTS // 2))
    yield Case("scalar", "fp32", partial(_pool, threads))
    yield Case("memory", "fp32", partial(_accumulate, beyond_caches))
    yield Case("cache", "fp32", partial(_accumulate, threads * 2 * _MIB_ELEMENTS))
    yield Case("page_faults", "fp32", partial(_fresh_tensor, max(40, 4 * scale) * _MIB_ELEMENTS))
    yield Case("matrix", "fp32", partial(_multiply, side))
    yield Case("convolution", "fp32", partial(_convolve, 2 * threads))
    yield Case("bf16", "bf16", partial(_multiply, side))


def of_gpu(target: Target) -> Iterator[Case]:
    yield Case("launch", "fp32", partial(_in_place, Tensor.neg_, 64))
    yield Case("memory", "fp32", partial(_accumulate, target.size(256 * _MIB_ELEMENTS, 256)))
    yield Case("fp32", "fp32", partial(_multiply, target.size(4096, 32)))
    (half,) = target.precisions("bf16")
    yield Case("tensor", half, partial(_multiply, target.size(8192, 64)))


def _tiny_training_step(operands: Operands) -> Work:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(8)))
    rows = operands.random(8, 8)
    return lambda: torch.autograd.grad(model(rows).sum(), list(model.parameters()))


def _row_for_each(threads: int, operands: Operands) -> Work:
    """A layer norm starts a thread for each row, however short."""
    return partial(functional.layer_norm, operands.random(threads, 16), [16])


def _in_place(function: Callable[[Tensor], Tensor], elements: int, operands: Operands) -> Work:
    return partial(function, operands.random(elements))


def _accumulate(elements: int, operands: Operands) -> Work:
    """Drawing so many random numbers would take longer than the probe."""
    total, step = (operands.random(1024).repeat(elements // 1024) for _ in range(2))
    return partial(total.add_, step)


def _pool(threads: int, operands: Operands) -> Work:
    return partial(functional.max_pool2d, operands.random(threads, 32, 64, 64), 3, 2)


def _fresh_tensor(elements: int, operands: Operands) -> Work:
    return partial(torch.ones, elements)


def _multiply(side: int, operands: Operands) -> Work:
    return partial(torch.mm, operands.random(side, side), operands.random(side, side).mT)


def _convolve(batch: int, operands: Operands) -> Work:
    shapes = (batch, 128, 32, 32), (128, 128, 3, 3)
    image, weight = (operands.random(*shape, layout=torch.channels_last) for shape in shapes)
    return partial(functional.conv2d, image, weight, padding=1)
