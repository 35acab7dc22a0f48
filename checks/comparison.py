"""The predicted side of each measurement."""

from collections import Counter
from collections.abc import Iterable

from data_file import Agreement, JobPrediction, KernelPrediction
from msgspec.structs import replace

from dryfit.calibrate.expectation import expect
from dryfit.calibrate.readings import JobReading, KernelReading, Memory, Setup
from dryfit.hardware.local import local_machine
from dryfit.hardware.specs import Machine
from dryfit.predict.estimate import estimate
from dryfit.records.graph import SYNCHRONIZE, TO_DEVICE, TO_HOST, Call, Operand
from dryfit.records.workload import Capture, Workload


def machine_for(setup: Setup) -> Machine | None:
    """This machine as torch uses it, or ``None`` if that is a GPU with no figures in the catalog.

    It is not calibrated, since the check is of what a first plan would say.
    """
    machine = replace(local_machine(), calibration=None)
    if setup.gpu is None:
        return replace(machine, gpu=None, gpus=0, cores=min(machine.cores, setup.threads))
    return machine if machine.gpu else None


def predict_job(workload: Workload, machine: Machine) -> JobPrediction:
    found = estimate(workload, workload.captures[0], machine)
    memory = Memory(found.peak_allocated_bytes)
    if machine.gpu:
        reserved_bytes = found.peak_reserved_bytes
        memory = Memory(found.peak_allocated_bytes, reserved_bytes, found.needed_bytes - reserved_bytes)
    return JobPrediction(found.step_seconds, found.step_seconds_range, memory, found.bottleneck)


def predict_kernel(reading: KernelReading, machine: Machine) -> KernelPrediction:
    return KernelPrediction(*expect(reading.calls, machine, tf32=reading.precision == "tf32", pinned=reading.pinned))


def compare_ops(reading: JobReading, capture: Capture) -> Agreement:
    on_gpu = capture.gpu is not None
    real, captured = (_kernel_counts(calls, on_gpu) for calls in (reading.calls, _mean_step(capture)))
    share = (real & captured).total() / max(real.total(), captured.total(), 1)
    return Agreement(share, dict((real - captured).most_common()), dict((captured - real).most_common()))


def _mean_step(capture: Capture) -> Iterable[tuple[Call, float]]:
    """Over a long job, so that what only the first step runs rounds to nothing."""
    for phase in capture.phases:
        graph = phase.graph
        for span in graph.spans:
            if span.activity == "step":
                share = span.repeats / phase.length.steps
                yield from ((graph.calls[op.call], share) for op in graph.ops[span.start : span.stop])


def _kernel_counts(calls: Iterable[tuple[Call, float]], on_gpu: bool) -> Counter[str]:
    totals: dict[str, float] = {}
    for call, count in calls:
        if _runs_kernel(call, on_gpu):
            key = f"{call.name}({_shapes(call.inputs)}) -> ({_shapes(call.outputs)})"
            totals[key] = totals.get(key, 0) + count
    return Counter({key: round(total) for key, total in totals.items()})


def _runs_kernel(call: Call, on_gpu: bool) -> bool:
    """A CPU has no transfers, and there the script's own counters cannot be told from the model's scalars."""
    if call.kind == "view" or call.name == SYNCHRONIZE:
        return False
    is_scalar = not any(operand.shape for operand in call.inputs + call.outputs)
    return on_gpu or not (is_scalar or call.name in (TO_DEVICE, TO_HOST))


def _shapes(operands: Iterable[Operand]) -> str:
    return ", ".join(f"{operand.dtype}{list(operand.shape)}".replace(" ", "") for operand in operands)
