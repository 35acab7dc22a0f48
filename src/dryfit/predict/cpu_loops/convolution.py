"""Convolutions. oneDNN copies its operands into blocks of channels, convolves, and copies the result back."""

import math
from typing import NamedTuple

from dryfit.predict.cpu_loops.loop import Code, Loop, fresh_pages, is_channels_last, named, setup, sweep
from dryfit.predict.cpu_loops.products import multiply
from dryfit.predict.kernels.kernel import Product
from dryfit.records.graph import Call, Operand

NAMES = ("aten.convolution", "aten._convolution", "aten.convolution_backward")

_CHANNEL_BLOCK = 16
# A thread takes at least a few rows of one block of channels.
_GRAIN_OUTPUTS = 1024
# From `use_mkldnn` in ATen's Convolution.cpp.
_MOST_NATIVE_ELEMENTS = 20_480
_LEAST_ONEDNN_BATCH = 16
# The widest filter that oneDNN's kernel for the gradient of depthwise weights takes.
_WIDEST_DEPTHWISE_GRADIENT = 3


class _Convolution(NamedTuple):
    """Named as for a plain convolution. A transposed one is its gradient, with the two images swapped."""

    image: Operand
    weight: Operand
    result: Operand
    groups: int
    strided: bool
    one_thread: bool

    def forward(self) -> list[Loop]:
        return self._pass(self._filters)

    def image_gradient(self) -> list[Loop]:
        return self._pass(self._channels)

    def weight_gradient(self) -> list[Loop]:
        if self._is_depthwise and self.weight.shape[-1] > _WIDEST_DEPTHWISE_GRADIENT:
            return [Loop(Code.ONEDNN_SETUP, 1), *self._unrolled(self.image.shape[0] * self.groups)]
        return self._pass(self._filters)

    def _pass(self, vector_axis: int) -> list[Loop]:
        if self._is_native:
            return [setup(4), *self._unrolled(self.image.shape[0])]
        tasks = max(self.image.elements, self.result.elements) / _GRAIN_OUTPUTS
        moved_bytes = sum(operand.distinct_bytes for operand in (self.image, self.weight, self.result))
        code, lanes = (Code.DEPTHWISE, self.groups) if self._is_depthwise else (Code.CONVOLUTION, vector_axis)
        padding = _CHANNEL_BLOCK * math.ceil(lanes / _CHANNEL_BLOCK) / lanes
        convolving = Loop(code, padding * self._product.flops, tasks, moved_bytes, 1, self.weight.dtype)
        return [Loop(Code.ONEDNN_SETUP, 1), convolving, *self._reorders(tasks)]

    def _reorders(self, tasks: float) -> list[Loop]:
        weights = sweep(Code.WEIGHT_REORDER, self.weight.elements, 2 * self.weight.distinct_bytes, tasks=tasks)
        if is_channels_last(self.result) or is_channels_last(self.image):
            return [weights]
        sizes = self.image.distinct_bytes, self.result.distinct_bytes
        images = sweep(Code.IMAGE_REORDER, self.image.elements + self.result.elements, 2 * sum(sizes), tasks=tasks)
        return [weights, images._replace(forks=2), *fresh_pages(*sizes)]

    def _unrolled(self, parts: int) -> list[Loop]:
        """Each window is copied into a column, and each of ``parts`` is then a plain matrix product."""
        pixels, _, window, groups = product = self._product
        copied = 0 if math.prod(self.weight.shape[2:]) == 1 and not self.strided else pixels * window * groups
        copying = sweep(Code.SCALAR, copied, 0, tasks=max(parts, self._channels))
        return [copying, Loop(Code.BLAS_SETUP, parts, parts), *multiply(product, self.weight)]

    @property
    def _product(self) -> Product:
        filters, *window = self.weight.shape
        return Product(self.result.elements // filters, self._filters, math.prod(window), self.groups)

    @property
    def _filters(self) -> int:
        return self.weight.shape[0] // self.groups

    @property
    def _channels(self) -> int:
        return self.weight.shape[1]

    @property
    def _is_depthwise(self) -> bool:
        return self.groups > 1 and self._channels == 1

    @property
    def _is_native(self) -> bool:
        """Whether torch keeps it from oneDNN."""
        if self.weight.dtype != "float32":
            return self.weight.dtype == "float64"
        batch, window = self.image.shape[0], self.weight.shape[2:]
        is_small = self.groups == batch == 1 and min(window) <= 3 and self.image.elements <= _MOST_NATIVE_ELEMENTS
        is_plain_product = max(window) == 1 and not self.strided and batch < _LEAST_ONEDNN_BATCH
        return is_small or (is_plain_product and self.one_thread)


def loops(call: Call, one_thread: bool) -> list[Loop]:
    operands, settings = named(call), call.attributes
    source, output = operands["input"], operands.get("grad_output") or call.outputs[0]
    image, result = (output, source) if settings.get("transposed") else (source, output)
    layer = _Convolution(image, operands["weight"], result, settings["groups"], max(settings["stride"]) > 1, one_thread)
    there, back = (
        (layer.image_gradient, layer.forward) if settings.get("transposed") else (layer.forward, layer.image_gradient)
    )
    if "grad_output" not in operands:
        return there()
    wants_input, wants_weight, _ = settings["output_mask"]
    return [*(back() if wants_input else ()), *(layer.weight_gradient() if wants_weight else ())]
