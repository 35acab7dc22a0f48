"""Convolutions of the kinds and sizes that image models are made of."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from dryfit.calibrate.kernels.case import LAYOUTS, Case, Operands, Target, both_ways, dimensions
from dryfit.calibrate.timing import Work


class _Layer(NamedTuple):
    kind: str
    channels: int
    filters: int
    side: int
    window: int
    stride: int = 1
    groups: int = 1


_LAYERS = (
    _Layer("dense", 3, 64, 224, 7, stride=2),
    _Layer("dense", 64, 64, 56, 3),
    _Layer("dense", 128, 128, 56, 3, stride=2),
    _Layer("dense", 256, 256, 14, 3),
    _Layer("dense", 512, 512, 7, 3),
    _Layer("dense", 320, 320, 32, 3),
    _Layer("dense", 64, 256, 56, 1),
    _Layer("dense", 1024, 256, 14, 1),
    _Layer("grouped", 128, 128, 56, 3, groups=32),
    _Layer("grouped", 512, 512, 14, 3, groups=8),
    _Layer("depthwise", 96, 96, 112, 3, stride=2, groups=96),
    _Layer("depthwise", 576, 576, 14, 3, groups=576),
    _Layer("depthwise", 192, 192, 28, 7, groups=192),
)


def cases(target: Target) -> Iterator[Case]:
    batch = target.size(64, 32)
    precisions = target.precisions("tf32", "bf16", "fp16")
    for full, layout, precision in itertools.product(_LAYERS, LAYOUTS, precisions):
        layer = full._replace(side=target.size(full.side, 2))
        image = dimensions(batch, layer.channels, layer.side, layer.side)
        name = f"{layer.kind} {image} to {layer.filters} k{layer.window} s{layer.stride} {layout}"
        yield from both_ways(Case(name, precision, partial(_convolve, layer, batch, LAYOUTS[layout])))


def _convolve(layer: _Layer, batch: int, layout: torch.memory_format, operands: Operands) -> Work:
    image = operands.random(batch, layer.channels, layer.side, layer.side, layout=layout)
    window = (layer.window, layer.window)
    weight = operands.random(layer.filters, layer.channels // layer.groups, *window, layout=layout)
    return partial(functional.conv2d, image, weight, None, layer.stride, layer.window // 2, 1, layer.groups)
