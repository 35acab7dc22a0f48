"""Convolutions, as the implicit matrix products that cuDNN and oneDNN make of them."""

import math
from typing import NamedTuple

from dryfit.predict.kernels.copies import dense_copies
from dryfit.predict.kernels.kernel import Family, Gradient, Kernel, Product, argument, aten, total_bytes
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Call, Operand

# Tensor cores load 16 bytes of channels at a time. Images whose channels do not come to a multiple are padded first.
_CHANNEL_BYTES = 16
# Each tap of a filter takes whole steps through a tile's depth, except in the kernels made for a first layer.
_TILE_DEPTH_BYTES, _FEW_CHANNELS = 64, 4
# From check_cudnn_depthwise_workload_with_filter in ATen's Convolution.cpp.
_CUDNN_DEPTHWISE_SIDES, _CUDNN_DEPTHWISE_LEAST_WIDTH = (1, 3, 5), 7
# For wider filters cuDNN has only a general kernel, which is taken to be like torch's own.
_WIDEST_TUNED_DEPTHWISE = 7


class _Convolution(NamedTuple):
    """Named as for a plain convolution. A transposed one is its gradient, with the two images swapped."""

    image: Operand
    weight: Operand
    result: Operand
    groups: int
    unit_stride: bool
    is_transposed: bool
    laid_out_like: Operand
    """What the library made. A gradient may arrive in any layout."""

    @property
    def filter_product(self) -> Product:
        filters, *window = self.weight.shape
        return Product(self.result.elements // filters, filters // self.groups, math.prod(window), self.groups)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @property
    def by_cudnn(self) -> bool:
        if not self.is_depthwise or self.channels_last:
            return True
        *_, height, width = self.weight.shape
        fits = (
            height == width and width in _CUDNN_DEPTHWISE_SIDES and self.image.shape[-1] >= _CUDNN_DEPTHWISE_LEAST_WIDTH
        )
        return self.weight.dtype == "float16" and fits

    def forward(self) -> Kernel:
        return self._kernel(self.filter_product, Gradient.NONE)

    def image_gradient(self) -> Kernel:
        channels = self.weight.shape[1]
        pixels = max(self.image.elements // (channels * self.groups), 1)
        depth = self.filter_product.flops / (2 * pixels * channels * self.groups)
        return self._kernel(Product(pixels, channels, depth, self.groups), Gradient.OF_INPUT)

    def weight_gradient(self) -> Kernel:
        pixels, filters, window, groups = self.filter_product
        return self._kernel(Product(window, filters, pixels, groups), Gradient.OF_WEIGHT)

    def _kernel(self, product: Product, gradient: Gradient) -> Kernel:
        moved_bytes = total_bytes((self.image, self.weight, self.result))
        made = self.image if gradient == Gradient.OF_INPUT else self.result
        kernel = Kernel(Family.DEPTHWISE, self.weight.dtype, moved_bytes, product.flops, elements=made.elements)
        kernel = kernel._replace(is_unmeasured=self.is_transposed or len(self.weight.shape) > 4)
        if self.is_depthwise:
            return kernel._replace(routine=self._depthwise_routine(gradient))
        # A 1 by 1 filter is a plain matrix product in either layout.
        pointwise = self.unit_stride and math.prod(self.weight.shape[2:]) == 1 and gradient == Gradient.NONE
        relayout_bytes = 0 if pointwise else moved_bytes
        if self.channels_last:
            images = self.image, self.result
            relayout_bytes = total_bytes(
                [each for each in images if each.shape[1] * each.element_bytes % _CHANNEL_BYTES]
            )
        winograd = self.unit_stride and self.groups == 1 and self.weight.shape[2:] == (3, 3)
        summed = self.weight.shape[0] // self.groups if gradient == Gradient.OF_INPUT else self.weight.shape[1]
        step = (_CHANNEL_BYTES if summed <= _FEW_CHANNELS else _TILE_DEPTH_BYTES) // self.weight.element_bytes
        return kernel._replace(
            family=Family.WINOGRAD if winograd else Family.CONVOLUTION,
            product=product,
            relayout_bytes=relayout_bytes,
            cold_bytes=self.weight.distinct_bytes,
            padding=math.ceil(summed / step) * step / summed,
            gradient=gradient,
        )

    def _depthwise_routine(self, gradient: Gradient) -> Routine:
        if self.channels_last and max(self.weight.shape[2:]) <= _WIDEST_TUNED_DEPTHWISE:
            return Routine.DEPTHWISE_GRADIENT_LAST if gradient else Routine.DEPTHWISE_LAST
        if self.by_cudnn and not self.channels_last:
            return Routine.DEPTHWISE_GRADIENT if gradient else Routine.DEPTHWISE
        return Routine.TORCH_DEPTHWISE_GRADIENT if gradient else Routine.TORCH_DEPTHWISE

    @property
    def channels_last(self) -> bool:
        return self.laid_out_like.strides[1] == 1


def _forward(call: Call) -> list[Kernel]:
    result = call.outputs[0]
    convolution = _convolution(call, result)
    kernels = [convolution.image_gradient() if call.attributes.get("transposed") else convolution.forward()]
    if convolution.by_cudnn and any(operand.name == "bias" for operand in call.inputs):
        # torch adds the bias after cuDNN has run.
        moved_bytes = 2 * result.distinct_bytes
        kernels.append(Kernel(Family.ELEMENTWISE, result.dtype, moved_bytes, result.elements, routine=Routine.INDEXED))
    return kernels + dense_copies([argument(call, "input")], channels_last=convolution.channels_last)


def _backward(call: Call) -> list[Kernel]:
    gradient = argument(call, "grad_output")
    convolution = _convolution(call, gradient)
    for_input = convolution.forward() if call.attributes.get("transposed") else convolution.image_gradient()
    for_bias = Kernel(Family.REDUCTION, gradient.dtype, gradient.distinct_bytes, gradient.elements)
    kernels = (for_input, convolution.weight_gradient(), for_bias)
    wanted = [kernel for kernel, asked in zip(kernels, call.attributes["output_mask"], strict=True) if asked]
    return wanted + dense_copies((gradient, argument(call, "input")), channels_last=convolution.channels_last)


def _convolution(call: Call, output: Operand) -> _Convolution:
    source = argument(call, "input")
    is_transposed = bool(call.attributes.get("transposed"))
    image, result = (output, source) if is_transposed else (source, output)
    # An image of one pixel is in both layouts at once.
    images = (each for each in call.outputs[:1] if each.shape in (image.shape, result.shape))
    made = next((each for each in images if math.prod(each.shape[2:]) > 1), source)
    unit_stride = all(step == 1 for step in call.attributes["stride"])
    return _Convolution(
        image, argument(call, "weight"), result, call.attributes["groups"], unit_stride, is_transposed, made
    )


RULES = aten("convolution _convolution", _forward) | aten("convolution_backward", _backward)
