"""What the cost model that plans use expects of a few calls, repeated back to back."""

from collections.abc import Sequence
from typing import NamedTuple

from dryfit.hardware.specs import Machine
from dryfit.predict.execution import execute
from dryfit.records.graph import Call, Graph, Op, Scope, Span
from dryfit.records.workload import GraphPhase, Length, Loader

# A pinning loader is how a Workload says that its batches are in pinned memory.
_PINNING_LOADER = Loader("", 0, 0, 0, 0, 0, workers=0, pin_memory=True)


class Expectation(NamedTuple):
    wall_seconds: float
    host_seconds: float
    device_seconds: float


def expect(calls: Sequence[Call], machine: Machine, *, tf32: bool = False, pinned: bool = False) -> Expectation:
    """For one repeat."""
    timeline = execute(as_phase(calls, tf32=tf32, pinned=pinned), "step", machine).timeline
    return Expectation(timeline.unhindered_seconds, float(timeline.host.sum()), float(timeline.device.sum()))


def as_phase(calls: Sequence[Call], *, tf32: bool = False, pinned: bool = False) -> GraphPhase:
    """A job whose every step is these calls."""
    ops = tuple(Op(at, 0, (-1,) * len(call.inputs), (-1,) * len(call.outputs)) for at, call in enumerate(calls))
    return GraphPhase(
        Graph(tuple(calls), (Scope("evaluation"),), ops, buffers=(), spans=(Span(0, len(ops), "step", 1),)),
        Length(1, "step", "one repeat"),
        trains=False,
        parameters=0,
        trainable_parameters=0,
        loaders=(_PINNING_LOADER,) if pinned else (),
        tf32_matmul=tf32,
        tf32_convolution=tf32,
    )
