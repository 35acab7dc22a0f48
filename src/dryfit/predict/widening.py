"""A GPU's capture as a CPU would run it: in fp32, where the half precision was meant for the GPU.

Autocast for CUDA does nothing on a CPU, and scripts that choose fp16 choose it for a GPU. CPUs do run bf16
weights, so a model that has them is left alone.
"""

import numpy as np
from msgspec.structs import replace

from dryfit.predict.columns import op_columns
from dryfit.predict.memo import by_identity
from dryfit.predict.rewriting import HALF_TYPES, retyped
from dryfit.records.graph import Call, Graph, Operand
from dryfit.records.workload import Capture


@by_identity(64)
def as_on_a_cpu(capture: Capture) -> Capture:
    """The same object if nothing would change."""
    if not capture.differs_without_gpu or not all(_would_widen(phase.graph) for phase in capture.phases):
        return capture
    return replace(capture, phases=tuple(replace(phase, graph=_in_fp32(phase.graph)) for phase in capture.phases))


def _would_widen(graph: Graph) -> bool:
    keeps_bf16 = any(graph.buffers[index].kind == "weight" for index in _buffers_in(graph, "bfloat16"))
    return not keeps_bf16 and bool(_buffers_in(graph, *HALF_TYPES))


def _buffers_in(graph: Graph, *dtypes: str) -> set[int]:
    ops = op_columns(graph.ops)
    of_call = [bytes(each.dtype in dtypes for each in call.inputs + call.outputs) for call in graph.calls]
    of_use = np.frombuffer(b"".join(map(of_call.__getitem__, ops.call.tolist())), np.bool_)
    return set(ops.used[of_use].tolist()) - {-1}


def _in_fp32(graph: Graph) -> Graph:
    growth = dict.fromkeys(_buffers_in(graph, *HALF_TYPES), 2)
    is_cast = list(map(_is_cast, graph.calls))
    # A weight needs no copy any more. Any other cast may be all that keeps its source's values alive.
    for op in graph.ops:
        if is_cast[op.call] and op.inputs[0] >= 0 and graph.buffers[op.inputs[0]].kind == "weight":
            growth |= {index: 0 for index in op.outputs if graph.buffers[index].kind != "weight"}
    buffers = (replace(each, size_bytes=each.size_bytes * growth.get(n, 1)) for n, each in enumerate(graph.buffers))
    return replace(graph, calls=tuple(map(_widened_call, graph.calls)), buffers=tuple(buffers))


def _is_cast(call: Call) -> bool:
    return call.name == "aten._to_copy" and {each.dtype for each in (*call.inputs, *call.outputs)} in (
        {"float32", half} for half in HALF_TYPES
    )


def _widened_call(call: Call) -> Call:
    inputs, outputs = (tuple(map(_widened, operands)) for operands in (call.inputs, call.outputs))
    return replace(call, inputs=inputs, outputs=outputs, kind="view" if _is_cast(call) else call.kind)


def _widened(operand: Operand) -> Operand:
    return retyped(operand, "float32") if operand.dtype in HALF_TYPES else operand
