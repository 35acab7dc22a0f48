"""Kernels that memory traffic limits, from sizes that fit in a cache to sizes far beyond it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dryfit.calibrate.kernels.case import Case, Operands, Target, both_ways, dimensions
from dryfit.calibrate.timing import Work

_WIDTH = 1024
_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "add in place": Tensor.add_,
    "copy": Tensor.copy_,
    "gelu": lambda tensor, _: functional.gelu(tensor),
    "dropout": lambda tensor, _: functional.dropout(tensor, 0.1),
    "cast": lambda tensor, _: tensor.to(torch.float16 if tensor.element_size() == 4 else torch.float32),
    "transpose": lambda tensor, _: tensor.t().contiguous(),
    "concatenate": lambda left, right: torch.cat((left, right), 1),
    "add a row": lambda tensor, other: tensor + other[0],
    "sum rows": lambda tensor, _: tensor.sum(1),
    "sum columns": lambda tensor, _: tensor.sum(0),
}


def elementwise(target: Target) -> Iterator[Case]:
    all_rows = (16, 256, 2048) if target.shrunk else (64, 1024, 4096, 16384, 131072)
    for name, rows, precision in itertools.product(_ELEMENTWISE, all_rows, target.precisions("fp32", "bf16")):
        yield Case(f"{name} {dimensions(rows, _WIDTH)}", precision, partial(_apply, _ELEMENTWISE[name], rows))


def norms(target: Target) -> Iterator[Case]:
    for precision in target.precisions("fp32", "bf16"):
        for (rows, width), kind in itertools.product(((1024, 768), (16384, 768), (8192, 4096)), ("layer", "rms")):
            shape = (target.size(rows, 32), width)
            yield from both_ways(Case(f"{kind} {dimensions(*shape)}", precision, partial(_row_norm, kind, shape)))
        for (channels, side), last in itertools.product(((64, 112), (256, 56), (1024, 14)), (False, True)):
            image = (target.size(64, 64), channels, side, side)
            name = f"batch {dimensions(*image)} channels-{'last' if last else 'first'}"
            yield from both_ways(Case(name, precision, partial(_batch_norm, image, last, True)))
            yield Case(f"frozen {name}", precision, partial(_batch_norm, image, last, False))
        image = (target.size(32, 32), 320, 32, 32)
        yield from both_ways(Case(f"group {dimensions(*image)}", precision, partial(_group_norm, image)))


def softmaxes(target: Target) -> Iterator[Case]:
    shapes = ((131072, 128), (32768, 1024), (8192, 4096), (2048, 50304))
    functions = {"softmax": torch.softmax, "log-softmax": torch.log_softmax}
    for (rows, width), kind, precision in itertools.product(shapes, functions, target.precisions("fp32", "bf16")):
        shape = (target.size(rows, 128), width)
        prepare = partial(_over_rows, functions[kind], shape)
        yield from both_ways(Case(f"{kind} {dimensions(*shape)}", precision, prepare))


def _apply(function: Callable[[Tensor, Tensor], Tensor], rows: int, operands: Operands) -> Work:
    return partial(function, operands.random(rows, _WIDTH), operands.random(rows, _WIDTH))


def _over_rows(function: Callable[[Tensor, int], Tensor], shape: tuple[int, int], operands: Operands) -> Work:
    return partial(function, operands.random(*shape), -1)


def _row_norm(kind: str, shape: tuple[int, int], operands: Operands) -> Work:
    width = shape[1]
    rows, weight = operands.random(*shape), operands.random(width)
    if kind == "rms":
        return partial(functional.rms_norm, rows, [width], weight)
    return partial(functional.layer_norm, rows, [width], weight, operands.random(width))


def _batch_norm(shape: tuple[int, int, int, int], channels_last: bool, training: bool, operands: Operands) -> Work:
    """As under autocast, where weights and statistics stay in fp32."""
    image = operands.random(*shape, layout=torch.channels_last if channels_last else torch.contiguous_format)
    weight, bias = (operands.random(shape[1], dtype=torch.float32) for _ in range(2))
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return partial(functional.batch_norm, image, mean, variance, weight, bias, training=training)


def _group_norm(shape: tuple[int, int, int, int], operands: Operands) -> Work:
    return partial(
        functional.group_norm, operands.random(*shape), 32, operands.random(shape[1]), operands.random(shape[1])
    )
