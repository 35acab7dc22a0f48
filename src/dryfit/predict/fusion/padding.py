"""Pad products whose rows are not aligned for tensor cores: torch/_inductor/fx_passes/pad_mm.py.

Inductor times both forms of any product that is bound by arithmetic. Here the padded one is taken to win.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from dryfit.predict.fusion.dataflow import Kind, Loop, Node, Read, Value, dense
from dryfit.predict.fusion.target import Target
from dryfit.records.graph import Call, Operand

_ALIGNMENT_BYTES = 16
# is_mm_compute_bound asks for half the device's operations per byte: 76 on an A100 and 148 on an H100.
_LEAST_INTENSITY = 100


def with_padded_products(nodes: Sequence[Node], target: Target) -> list[Node]:
    result = []
    for node in nodes:
        if target.uses_triton and _gains_by_padding(node.call, target):
            result += _pad(node)
        result.append(node)
    return result


def _gains_by_padding(call: Call, target: Target) -> bool:
    if call.name not in ("aten.mm", "aten.addmm", "aten.bmm") or len(call.outputs) != 1:
        return False
    left, right = call.inputs[-2:]
    if left.dtype not in ("float16", "bfloat16") and not (left.dtype == "float32" and target.tf32):
        return False
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    intensity = rows * depth * columns / max(depth * (rows + columns) + rows * columns, 1)
    pitches = (max(each.strides[-2:]) * each.element_bytes for each in (left, right, *call.outputs))
    return intensity > _LEAST_INTENSITY and any(pitch % _ALIGNMENT_BYTES for pitch in pitches)


def _pad(node: Node) -> list[Node]:
    """Give the product padded operands, and return the nodes that make them. Its users read a slice."""
    call, pads, inputs = node.call, [], list(node.call.inputs)
    for index, operand in enumerate(call.inputs):
        if (padded := _padded(operand)) is not operand:
            pad = Call("aten.constant_pad_nd", (operand,), (padded,))
            reads, result = [node.reads[index].scattered()], Value.like(padded)
            pads.append(Node(Kind.POINTWISE, pad, node.origin, node.backward, reads, [result], Loop(padded.elements)))
            inputs[index], node.reads[index] = padded, Read(result)
    node.call = replace(call, inputs=tuple(inputs), outputs=(_padded(call.outputs[0]),))
    return pads


def _padded(operand: Operand) -> Operand:
    step = _ALIGNMENT_BYTES // operand.element_bytes
    shape = (*operand.shape[:-2], *(math.ceil(size / step) * step for size in operand.shape[-2:]))
    return operand if shape == operand.shape else dense(shape, operand.dtype, operand.element_bytes, operand.name)
