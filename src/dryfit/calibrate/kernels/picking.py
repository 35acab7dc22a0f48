"""Kernels that work out an address for each element: windows over images, and rows picked from tables."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dryfit.calibrate.kernels.case import LAYOUTS, Case, Operands, Target, both_ways, dimensions
from dryfit.calibrate.timing import Work

_WINDOWS: dict[str, Callable[[Tensor], Tensor]] = {
    "max pool": partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1),
    "average pool": partial(functional.avg_pool2d, kernel_size=2),
    "global pool": partial(functional.adaptive_avg_pool2d, output_size=1),
    "bilinear": partial(functional.interpolate, scale_factor=2, mode="bilinear"),
}


def windows(target: Target) -> Iterator[Case]:
    shapes = ((target.size(64, 32), 64, 56, 56), (target.size(64, 32), 512, 14, 14))
    for name, shape, layout, precision in itertools.product(
        _WINDOWS, shapes, LAYOUTS, target.precisions("fp32", "bf16")
    ):
        prepare = partial(_slide, _WINDOWS[name], shape, LAYOUTS[layout])
        yield from both_ways(Case(f"{name} {dimensions(*shape)} {layout}", precision, prepare))


def lookups(target: Target) -> Iterator[Case]:
    rows = target.size(50304, 16)
    for full, width in ((2048, 768), (65536, 768), (262144, 64)):
        count = target.size(full, 64)
        name = f"embedding {count} of {dimensions(rows, width)}"
        yield from both_ways(Case(name, "fp32", partial(_look_up, count, rows, width)))


def _slide(
    function: Callable[[Tensor], Tensor], shape: tuple[int, ...], layout: torch.memory_format, operands: Operands
) -> Work:
    return partial(function, operands.random(*shape, layout=layout))


def _look_up(count: int, rows: int, width: int, operands: Operands) -> Work:
    ids = torch.randint(rows, (count,), device=operands.device)
    return partial(functional.embedding, ids, operands.random(rows, width))
