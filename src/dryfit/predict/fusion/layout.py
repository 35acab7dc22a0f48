"""Inductor's choice of channels-last for convolutions: ``decide_layout_opt`` in torch/_inductor/graph.py."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from dryfit.predict.fusion.dataflow import Kind, Loop, Node, Read, Value
from dryfit.predict.fusion.target import Target
from dryfit.records.graph import TO_DEVICE, Call, Operand

CONVOLUTION = "aten.convolution"
_FIXED_LAYOUTS = (TO_DEVICE, "aten.mm", "aten.addmm", "aten.bmm")
_Shape = Literal["grouped", "small", "narrowing", "plain"]

_MOST_NODES_PER_CONVOLUTION = 300
# A traced graph has about this many nodes for each recorded op, once it has its inputs and decompositions.
_NODES_PER_OP = 2
_SMALL_CHANNELS = 64
_INFERENCE_TIME_RATIO: dict[_Shape, float] = {"grouped": 1.358, "small": 0.783, "narrowing": 0.725, "plain": 0.823}


def prefers_channels_last(convolutions: Sequence[Call], ops: int, trains: bool, target: Target) -> bool:
    """For a whole compiled graph of ``ops`` forward ops."""
    if not convolutions or target.device == "rocm":
        return False
    if not target.uses_triton:
        return True
    if ops * _NODES_PER_OP >= _MOST_NODES_PER_CONVOLUTION * len(convolutions):
        return False
    if trains:
        ruled_out = any(_is_grouped(call) or _narrows(call) for call in convolutions)
        return not ruled_out and not all(map(_is_small, convolutions))
    return sum(_flops(call) * (_INFERENCE_TIME_RATIO[_shape(call)] - 1) for call in convolutions) <= 0


def _is_grouped(call: Call) -> bool:
    return call.attributes.get("groups", 1) > 1 and call.inputs[1].shape[1] > 1


def _is_small(call: Call) -> bool:
    return max(call.inputs[1].shape[:2]) <= _SMALL_CHANNELS


def _narrows(call: Call) -> bool:
    filters, channels, height, *_ = call.inputs[1].shape
    return 2 * filters <= channels and height > 1


def _shape(call: Call) -> _Shape:
    if _is_grouped(call):
        return "grouped"
    return "small" if _is_small(call) else "narrowing" if _narrows(call) else "plain"


def _flops(call: Call) -> int:
    image = call.inputs[0] if call.attributes.get("transposed") else call.outputs[0]
    return 2 * image.elements * math.prod(call.inputs[1].shape[1:])


def in_channels_last(nodes: Sequence[Node]) -> list[Node]:
    """Generated kernels write whichever layout is wanted. What comes from anywhere else is copied."""
    result: list[Node] = []
    copies: dict[Read, Read] = {}
    for node in nodes:
        if _is_planar_convolution(node.call):
            for index, (read, operand) in enumerate(zip(node.reads, node.call.inputs, strict=True)):
                if not _needs_copy(read, operand):
                    continue
                if read not in copies or read.share < 1:
                    result.append(_copy(node, read, operand))
                    copies[read] = Read(result[-1].outputs[0])
                node.reads[index] = copies[read]
            inputs, outputs = (tuple(map(_channels_last, each)) for each in (node.call.inputs, node.call.outputs))
            node.call = replace(node.call, inputs=inputs, outputs=outputs)
        result.append(node)
    return result


def _is_planar_convolution(call: Call) -> bool:
    return call.name in (CONVOLUTION, f"{CONVOLUTION}_backward") and len(call.inputs[0].shape) == 4


def _needs_copy(read: Read, operand: Operand) -> bool:
    if len(operand.shape) != 4:
        return False
    wanted = zip(operand.shape, operand.strides, _channels_last(operand).strides, strict=True)
    if all(size == 1 or stride == best for size, stride, best in wanted):
        return False
    maker = read.value.maker
    return read.value.is_given or read.share < 1 or (maker is not None and maker.call.name in _FIXED_LAYOUTS)


def _copy(user: Node, read: Read, operand: Operand) -> Node:
    call = Call("aten.clone", (operand,), (_channels_last(operand),), kind="pointwise")
    copy = Value.like(call.outputs[0])
    return Node(Kind.POINTWISE, call, user.origin, user.backward, [read], [copy], Loop(operand.elements))


def _channels_last(operand: Operand) -> Operand:
    if len(operand.shape) != 4:
        return operand
    _, channels, height, width = operand.shape
    return replace(operand, strides=(height * width * channels, 1, width * channels, channels))
