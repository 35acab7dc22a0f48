"""Predict what one capture does on one machine."""

from functools import cache

from dryfit.errors import DryfitError
from dryfit.hardware.catalog import cpu_named
from dryfit.hardware.specs import Machine
from dryfit.predict.constants import constants
from dryfit.predict.execution import execute
from dryfit.predict.feeding import Host, Pipeline
from dryfit.predict.fusion import as_compiled
from dryfit.predict.intake import input_cost, intake_of
from dryfit.predict.memory import peaks
from dryfit.predict.notes import machine_notes
from dryfit.predict.ranges import basis_of, seconds_range
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import kernel_table
from dryfit.predict.widening import as_on_a_cpu
from dryfit.records.estimate import Bottleneck, Estimate, Feeding
from dryfit.records.graph import Activity
from dryfit.records.workload import Capture, Workload

__all__ = ["estimate", "input_cost", "unmodelled_ops"]

# From here on, better feeding is worth more than a modestly faster device.
_STARVED_FRACTION = 0.25
_WIDENED = "On a CPU the job is costed in fp32, since its half precision is taken to be for GPUs only"


def estimate(workload: Workload, capture: Capture, machine: Machine, *, workers: int | None = None) -> Estimate:
    """On one of the machine's GPUs if it has any, else on its CPU. ``workers`` replaces the loaders' own."""
    if workers is not None and workers < 0:
        raise DryfitError(f"A loader cannot have {workers} workers. Give 0 or more.")
    if not capture.phases:
        raise DryfitError("The capture holds no work to predict. Capture the script again.")
    recorded, capture = capture, capture if machine.gpu else as_on_a_cpu(capture)
    widened, capture = capture is not recorded, as_compiled(capture, machine)
    memory = peaks(capture, machine, workers)
    host = Host(machine, _slowness(workload, machine), workers, machine.ram_bytes - memory.host_bytes)
    steps = _pipelines(capture, "step", host)
    step_count = sum(phase.length.steps for phase in capture.phases) or 1
    longest = max(steps, key=lambda pipeline: pipeline.seconds)
    feeding = longest.feeding()
    low, high = seconds_range(steps, machine)
    return Estimate(
        step_seconds=_seconds(steps) / step_count,
        step_seconds_range=(low / step_count, high / step_count),
        evaluation_seconds=_seconds(_pipelines(capture, "evaluation", host)),
        once_seconds=_seconds(_pipelines(capture, "once", host)) + _start_seconds(capture, host),
        peak_allocated_bytes=memory.allocated_bytes,
        peak_reserved_bytes=memory.reserved_bytes,
        peak_parts=memory.parts,
        needed_bytes=memory.needed_bytes,
        host_bytes=memory.host_bytes,
        bottleneck=_bottleneck(longest, feeding),
        basis=basis_of(machine),
        feeding=feeding,
        notes=(_WIDENED,) if widened else machine_notes(capture, machine),
    )


def unmodelled_ops(capture: Capture) -> tuple[str, ...]:
    """The operators with no cost model. Each is counted by the bytes that it reads and writes."""
    return tuple(sorted({name for phase in capture.phases for name in kernel_table(phase.graph).unmodelled}))


def _slowness(workload: Workload, machine: Machine) -> float:
    """Times measured on a CPU that is not in the catalog are taken as they are."""
    speed = _scalar_speed(workload.origin.cpu_name)
    return speed / machine.cpu.scalar_speed if speed else 1.0


@cache
def _scalar_speed(cpu_name: str) -> float | None:
    cpu = cpu_named(cpu_name)
    return cpu.scalar_speed if cpu else None


def _pipelines(capture: Capture, activity: Activity, host: Host) -> list[Pipeline]:
    return [
        Pipeline(execute(phase, activity, host.machine), intake_of(phase, activity), host) for phase in capture.phases
    ]


def _seconds(pipelines: list[Pipeline]) -> float:
    return sum(pipeline.seconds for pipeline in pipelines)


def _start_seconds(capture: Capture, host: Host) -> float:
    model = constants().process
    cuda = model.cuda_start_seconds if host.machine.gpu else 0
    compiling = model.compile_seconds / host.machine.cpu.scalar_speed if _compiles(capture) else 0
    return capture.startup_seconds * host.slowness + cuda + compiling


def _compiles(capture: Capture) -> bool:
    return any(schedule_of(phase.graph, "step").fuses for phase in capture.phases)


def _bottleneck(pipeline: Pipeline, feeding: Feeding) -> Bottleneck:
    if feeding.idle_fraction >= _STARVED_FRACTION:
        return "storage" if feeding.limit == "storage" else "input"
    compute, memory = pipeline.execution.compute_seconds, pipeline.execution.memory_seconds
    shares: dict[Bottleneck, float] = {
        "compute": compute,
        "memory-bandwidth": memory,
        "launch": pipeline.fed_seconds - compute - memory,
    }
    return max(shares, key=shares.__getitem__)
