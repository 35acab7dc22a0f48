"""Time each case of a family. One that fails does not stop the rest."""

from collections.abc import Callable, Iterator

import torch

from dryfit.calibrate.kernels import attention, convolution, launches, matmul, optimizers, picking, sweeps
from dryfit.calibrate.kernels.case import Case, Operands, Target
from dryfit.calibrate.op_stream import OpStream
from dryfit.calibrate.readings import Gap, KernelReading
from dryfit.calibrate.timing import time_host_and_gpu, time_work
from dryfit.records.graph import SYNCHRONIZE, Call

FAMILIES: dict[str, Callable[[Target], Iterator[Case]]] = {
    "overhead": launches.overheads,
    "transfer": launches.transfers,
    "attention": attention.cases,
    "convolution": convolution.cases,
    "matmul": matmul.cases,
    "norm": sweeps.norms,
    "softmax": sweeps.softmaxes,
    "elementwise": sweeps.elementwise,
    "optimizer": optimizers.cases,
    "window": picking.windows,
    "lookup": picking.lookups,
}
# How torch says that a card is too small, or that the attention backend asked for cannot run on it.
_BEYOND_THE_DEVICE = ("out of memory", "No available kernel", "No viable backend")


def time_family(family: str, device: torch.device, shrunk: bool, timed_seconds: float) -> Iterator[KernelReading | Gap]:
    torch.manual_seed(0)
    for case in FAMILIES[family](Target(device, shrunk)):
        yield time_case(family, case, device, timed_seconds)


def time_case(family: str, case: Case, device: torch.device, timed_seconds: float) -> KernelReading | Gap:
    try:
        with case.context():
            return _measure(family, case, device, timed_seconds)
    except Exception as error:
        is_beyond = any(phrase in str(error) for phrase in _BEYOND_THE_DEVICE)
        name, reason = f"{family} {case.name} {case.precision}", f"{type(error).__name__}: {error}"
        return Gap(name, "skipped" if is_beyond else "failed", reason)


def _measure(family: str, case: Case, device: torch.device, timed_seconds: float) -> KernelReading:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
    work = case.prepare(Operands(device, case.precision))
    work()  # libraries load and plan, and optimizers make their state
    with OpStream(device) as stream:
        work()
    calls = (*stream.calls, *([Call(SYNCHRONIZE, syncs=True)] if case.synchronizes else []))
    wall = time_work(work, device, timed_seconds)
    is_queued = device.type == "cuda" and not any(call.syncs for call in calls)
    apart = time_host_and_gpu(work, wall, len(calls)) if is_queued else None
    host_seconds, device_seconds = apart or (None, None)
    return KernelReading(
        family=family,
        name=case.name,
        precision=case.precision,
        pinned=case.pinned,
        calls=calls,
        wall=wall,
        host_seconds=host_seconds,
        device_seconds=device_seconds,
    )
