"""Torch's rules for the strides of views and of results."""

from collections.abc import Sequence
from functools import cmp_to_key
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.rewriting import packed_strides
from dryfit.records.graph import Call, Operand

Strides = tuple[int, ...]

_CONVOLUTIONS = ("aten.convolution", "aten._convolution", "aten.convolution_backward")
# Parts of the names of operators whose images come out in the format that they went in.
_KEEP_FORMAT = ("batch_norm", "pool", "upsample", "constant_pad")
# These give TensorIterator their saved tensor before the gradient (aten/src/ATen/native/Activation.cpp).
_SAVED_FIRST = ("threshold_backward", "leaky_relu_backward", "_prelu_kernel_backward")
# Laid out as pointwise operators are, though torch does not tag them so.
_LIKE_POINTWISE = (
    "_to_copy", "native_dropout", "where", "masked_fill", "rsub", "floor_divide", "flip", "hardswish", "hardsigmoid",
    "hardtanh", "leaky_relu", "elu", "mish", "softplus", "_prelu_kernel", "clone",
)  # fmt: skip


class Layout(NamedTuple):
    """A buffer that is now laid out differently, as the tensor that it was made for."""

    shape: tuple[int, ...]
    old: Strides
    new: Strides

    def view(self, operand: Operand) -> Strides | None:
        """``None`` where the view merges axes that are no longer next to each other."""
        if (operand.shape, operand.strides) == (self.shape, self.old):
            return self.new
        axes = sorted(axis for axis in zip(self.old, self.shape, self.new, strict=True) if axis[1] > 1)
        strides = [_stride_in(axes, *axis) for axis in zip(operand.shape, operand.strides, strict=True)]
        return None if None in strides else tuple(stride or 0 for stride in strides)


def _stride_in(axes: list[tuple[int, int, int]], size: int, stride: int) -> int | None:
    """``axes`` has the old stride, size and new stride of each of the buffer's axes, fastest first."""
    spanned = [axis for axis in axes if stride < axis[0] * axis[1] and axis[0] <= stride * max(size - 1, 1)]
    if not spanned:
        return stride
    old, _, new = spanned[0]
    stay_together = all(other_new * old == new * other_old for other_old, _, other_new in spanned)
    return stride // old * new if stay_together else None


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return packed_strides(shape, reversed(range(len(shape))))


def channels_last_strides(shape: Sequence[int]) -> Strides:
    return packed_strides(shape, (1, *range(len(shape) - 1, 1, -1), 0))


def packed_like(operand: Operand) -> Strides:
    """What ``empty_like`` gives: the same order of axes, with no gaps."""
    return packed_strides(operand.shape, _fastest_first(operand.shape, [operand]))


def has_strides(operand: Operand, strides: Strides) -> bool:
    """Those of axes of one element make no difference."""
    return all(
        size == 1 or one == other for size, one, other in zip(operand.shape, operand.strides, strides, strict=True)
    )


def is_channels_last(operand: Operand) -> bool:
    """As ``suggest_memory_format`` decides it (c10/core/MemoryFormat.h), gaps and all."""
    rank, shape, strides = len(operand.shape), operand.shape, operand.strides
    if rank not in (4, 5) or not strides[1]:
        return False
    least = 0
    for axis in (1, *range(rank - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def format_strides(shape: Sequence[int], channels_last: bool) -> Strides:
    return channels_last_strides(shape) if channels_last else contiguous_strides(shape)


def laid_out(call: Call, output: Operand) -> Operand:
    """A new result of the call, whose inputs have their new strides."""
    if "memory_format" in call.attributes and call.attributes["memory_format"] != "preserve_format":
        return output
    name = call.name.removeprefix("aten.")
    if call.kind == "pointwise" or name.removesuffix("_backward") in _LIKE_POINTWISE or name.endswith("_like"):
        inputs = call.inputs[::-1] if name in _SAVED_FIRST else call.inputs
        return replace(output, strides=packed_strides(output.shape, _fastest_first(output.shape, inputs)))
    if len(output.shape) not in (4, 5) or (channels_last := _answers_channels_last(call)) is None:
        return output
    return replace(output, strides=format_strides(output.shape, channels_last))


def _answers_channels_last(call: Call) -> bool | None:
    images = [each for each in call.inputs if each.name in ("input", "self", "weight")] or call.inputs[:1]
    if call.name in _CONVOLUTIONS:
        return any(map(is_channels_last, images))
    if call.name == "aten.cat":
        return all(map(is_channels_last, call.inputs))
    return is_channels_last(images[0]) if any(part in call.name for part in _KEEP_FORMAT) else None


def _fastest_first(shape: Sequence[int], inputs: Sequence[Operand]) -> list[int]:
    """TensorIterator's order: of two axes, the first input that tells them apart says which is faster."""
    rank = len(shape)
    strides = [(0,) * (rank - len(each.shape)) + _broadcast(each, shape) for each in inputs if len(each.shape) <= rank]

    def compare(one: int, other: int) -> int:
        telling = (
            each[one] - each[other] or shape[one] - shape[other] for each in strides if each[one] and each[other]
        )
        return next(filter(None, telling), 0)

    return sorted(range(rank - 1, -1, -1), key=cmp_to_key(compare))


def _broadcast(operand: Operand, shape: Sequence[int]) -> Strides:
    axes = zip(operand.shape, operand.strides, shape[len(shape) - len(operand.shape) :], strict=True)
    return tuple(stride if size == full else 0 for size, stride, full in axes)
