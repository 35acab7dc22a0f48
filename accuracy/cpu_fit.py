"""Fit the CPU's constants and the host's, and write them to predict/data/cpu.toml.

Each stage fits the constants that its evidence isolates: single operators, counts of page faults, whole steps, and
last the one published CPU with many cores.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path

import msgspec
import numpy as np
from captures import captured
from cpu_cases import cpu_step_cases
from cpu_jobs import words
from cpu_readings import TimedJob, read_probes, read_timings
from msgspec.structs import astuple, replace
from scipy.optimize import least_squares

from dryfit.calibrate.expectation import as_phase
from dryfit.hardware.calibration import CpuCalibration
from dryfit.hardware.catalog import cpu_named
from dryfit.hardware.specs import Cpu
from dryfit.predict.cpu import call_costs, loop_table
from dryfit.predict.cpu_constants import CpuConstants, Dispatch
from dryfit.predict.cpu_footprint import footprint_of
from dryfit.predict.cpu_loops.loop import PAGE_BYTES, Code
from dryfit.predict.cpu_loops.rules import LoopTable, tabulate
from dryfit.predict.cpu_rates import cpu_rates
from dryfit.predict.dispatch import host_events
from dryfit.predict.fusion import as_compiled
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats
from dryfit.records.workload import GraphPhase

CONSTANTS = Path(str(files("dryfit.predict").joinpath("data/cpu.toml")))

Values = dict[str, float]
"""By ``section.name``."""

_LOOPS = ("peak_shares.", "vector_seconds.", "scalar_seconds.", "setup_seconds.")
_ASSUMED = "vector_seconds.depthwise"
_OF_OPERATORS = ("memory.core_gb_per_second", "memory.cache_gb_per_second")
_PER_OP = (
    *(f"dispatch.{name}" for name in Dispatch.__struct_fields__ if name not in ("compiled_seconds", "pass_seconds")),
    *("setup_seconds.aten_setup", "setup_seconds.blas_setup"),
)
_OF_STEPS = (*_PER_OP, "dispatch.pass_seconds", "memory.unmap_seconds", "memory.refetch_seconds")
_OF_MANY_CORES = (
    "memory.socket_share",
    "memory.bare_metal_share",
    "threads.avx512_clock_share",
    "threads.fork_seconds",
)
# What the stopwatch itself adds to each operator. It is fitted along with them, and not shipped.
_LISTENING = "stopwatch.listening_seconds"
# Shorter calls are mostly the stopwatch, so only whole steps tell what they cost.
_LEAST_SECONDS = 8e-6
# Steps tell only some sums of the host's costs apart. This weak pull settles the rest, and keeps each above zero.
_TYPICAL_HOST_SECONDS, _PULL = 1.5e-6, 0.05
# Beyond this logarithm of a ratio, an error counts by its size and not by its square.
_OUTLIER = 0.1


def fit(folder: Path) -> None:
    """``folder`` holds the published tables."""
    jobs = read_timings()
    values = _read() | {_LISTENING: 2e-6}
    steps = [Step.of(job) for job in jobs]
    values = _fit_operators(values, [Operators(job, step) for job, step in zip(jobs, steps, strict=True)])
    values["memory.refault_share"] = _refault_share(jobs, steps)
    values = _fit_steps(values, jobs, steps)
    values = _fit_many_cores(values, published_steps(folder))
    _write(values | _probe_speedups(model_of(values), max(steps, key=lambda step: step.cores)))


class Step:
    """A captured step, ready to be costed under any constants."""

    def __init__(self, phase: GraphPhase, cpu: Cpu, cores: float) -> None:
        graph, schedule = phase.graph, schedule_of(phase.graph, "step")
        self.cpu, self.cores = cpu, cores
        self.table, self.footprint = loop_table(graph, cores < 2), footprint_of(graph)
        self.counts = schedule.call_weights / phase.length.steps
        self.host_events = host_events(graph, "step") @ schedule.repeats / phase.length.steps
        self.loose_pages = self.table.heap_bytes / PAGE_BYTES * self.footprint.loose_share

    @classmethod
    def of(cls, job: TimedJob) -> "Step":
        cpu = cpu_named(job.cpu_name)
        assert cpu, f"{job.cpu_name} is not in the catalog"
        return cls(captured("cpu_loop", words(job.name)[1:], None)[1].phases[0], cpu, job.threads)

    def call_seconds(self, table: LoopTable, refaults: Floats, model: CpuConstants) -> Floats:
        rates = cpu_rates(self.cpu, self.cores, CpuCalibration(), model)
        seconds: Floats = np.sum(call_costs(table, refaults, self.footprint.live_bytes, rates, model), 0)
        return seconds

    def seconds(self, model: CpuConstants, refault_share: float) -> float:
        kernels = self.counts @ self.call_seconds(self.table, self.loose_pages * refault_share, model)
        return float(kernels + self.host_events @ astuple(model.dispatch) / self.cpu.scalar_speed)

    def refault_share(self, job: TimedJob) -> float:
        """That which gives the page faults that were counted."""
        refaults = job.page_faults - float(self.counts @ _mapped_pages(self.table))
        return max(refaults, 0) / max(float(self.counts @ self.loose_pages), 1)


class Operators:
    """The timed calls of one job, with the page faults that each was seen to take."""

    def __init__(self, job: TimedJob, step: Step) -> None:
        self.step = step
        self.calls = [each for each in job.calls if each.seconds > _LEAST_SECONDS]
        self.table = tabulate([each.call for each in self.calls], job.threads < 2)
        counts, self.seconds, faults = np.reshape([astuple(each)[1:] for each in self.calls], (-1, 3)).T
        self.refaults = faults - _mapped_pages(self.table)
        self.shares = counts * self.seconds / job.step_seconds

    def errors(self, values: Values) -> Floats:
        model = model_of(values)
        # Both are paid between operators.
        model = replace(model, memory=replace(model.memory, unmap_seconds=0, refetch_seconds=0))
        seconds = self.step.call_seconds(self.table, self.refaults, model) + values[_LISTENING]
        errors: Floats = np.log(seconds / self.seconds)
        return errors


def _mapped_pages(table: LoopTable) -> Floats:
    return table.per_call(table.operations * (table.code == Code.PAGE_FAULT))


def _fit_operators(values: Values, jobs: Sequence[Operators]) -> Values:
    """Each call counts by its share of its step."""
    names = [
        *(name for name in values if name.startswith(_LOOPS) and name not in (*_PER_OP, _ASSUMED)),
        *_OF_OPERATORS,
        _LISTENING,
    ]
    weights = np.concatenate([job.shares for job in jobs])
    return _solve(values, names, lambda trial: np.concatenate([job.errors(trial) for job in jobs]), weights)


def _refault_share(jobs: Sequence[TimedJob], steps: Sequence[Step]) -> float:
    """From one run to the next it varies between nothing and all."""
    pairs = zip(jobs, steps, strict=True)
    large = [step.refault_share(job) for job, step in pairs if step.counts @ step.loose_pages]
    return float(np.median(large))


def _fit_steps(values: Values, jobs: Sequence[TimedJob], steps: Sequence[Step]) -> Values:
    def errors(trial: Values) -> Floats:
        model = model_of(trial)
        pairs = zip(jobs, steps, strict=True)
        ratios = [step.seconds(model, step.refault_share(job)) / job.step_seconds for job, step in pairs]
        return np.append(np.log(ratios), _PULL * np.log([trial[name] / _TYPICAL_HOST_SECONDS for name in _PER_OP]))

    return _solve(values, _OF_STEPS, errors)


def published_steps(folder: Path) -> list[tuple[Step, float]]:
    """Those of the fitting side, each with its seconds."""
    steps = []
    for case in cpu_step_cases(folder, "fitting"):
        _, capture = captured(case.job, case.arguments, None)
        if case.is_comparable(capture.phases[0]):
            (phase,) = as_compiled(capture, case.machine).phases
            steps.append((Step(phase, case.machine.cpu, case.machine.cores), case.seconds))
    return steps


def _fit_many_cores(values: Values, steps: Sequence[tuple[Step, float]]) -> Values:
    def errors(trial: Values) -> Floats:
        model = model_of(trial)
        return np.log([step.seconds(model, model.memory.refault_share) / seconds for step, seconds in steps])

    return _solve(values, _OF_MANY_CORES, errors)


def _probe_speedups(model: CpuConstants, machine: Step) -> Values:
    ratios = defaultdict(list)
    for probe in read_probes():
        step = Step(as_phase(probe.kernel.calls), machine.cpu, machine.cores)
        ratios[probe.kernel.name].append(step.seconds(model, 0) / probe.kernel.wall.median_seconds)
    return {f"probe_speedups.{name}": float(np.median(each)) for name, each in ratios.items()}


def _solve(
    values: Values, names: Sequence[str], errors: Callable[[Values], Floats], weights: Floats | float = 1
) -> Values:
    """No constant may be negative, nor a share above 1."""
    scales = np.array([values[name] for name in names])
    most = np.array([1 if name.startswith("peak_") or name.endswith("_share") else np.inf for name in names]) / scales

    def trial(factors: Floats) -> Values:
        return values | dict(zip(names, (factors * scales).tolist(), strict=True))

    def residuals(factors: Floats) -> Floats:
        error = errors(trial(factors))
        softened: Floats = error * np.sqrt(weights / np.hypot(error, _OUTLIER))
        return softened

    return trial(least_squares(residuals, np.ones(len(names)), bounds=(0, most), ftol=1e-4).x)


def model_of(values: Values) -> CpuConstants:
    sections: dict[str, Values] = {section: {} for section in CpuConstants.__struct_fields__}
    for key, value in values.items():
        section, name = key.split(".")
        sections.get(section, {})[name] = value
    return msgspec.convert(sections, CpuConstants)


def _read() -> Values:
    sections = tomllib.loads(CONSTANTS.read_text(encoding="utf-8"))
    return {f"{section}.{name}": value for section, entries in sections.items() for name, value in entries.items()}


def _write(values: Values) -> None:
    """Only the values change, so that each keeps its comment."""
    lines = CONSTANTS.read_text(encoding="utf-8").splitlines(keepends=True)
    CONSTANTS.write_text("".join(_with_values(lines, values)), encoding="utf-8")


def _with_values(lines: Iterable[str], values: Values) -> Iterable[str]:
    section = ""
    for line in lines:
        if heading := re.match(r"\[(\w+)\]", line):
            section = heading[1]
        elif entry := re.match(r"(\w+) = \S+", line):
            rounded = float(f"{values[f'{section}.{entry[1]}']:.3g}")
            line = f"{entry[1]} = {rounded}{line[entry.end() :]}"
        yield line
