"""Really run a job in this process, and time its steps and each of its operators."""

import platform
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from cpu_jobs import words
from cpu_readings import TimedCall, TimedJob
from torch._ops import OpOverload

from dryfit.calibrate.op_stream import OpStream
from dryfit.calibrate.real_run import run_observed
from dryfit.hardware.local import cpu_name
from dryfit.instrument.trace import Trace
from dryfit.script.command import Script

_CPU = torch.device("cpu")
_WARM_UP_STEPS = 3
_STEPS, _STEP_SECONDS = 7, 0.6
_TRACED_STEPS, _TRACED_SECONDS = 3, 0.3


class _OpClock(OpStream):
    """Notes only each operator's seconds and page faults, so as to leave the caches as they would be."""

    def __init__(self) -> None:
        super().__init__(_CPU)
        self.readings: list[tuple[float, int]] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        faults, started = _page_faults(), time.perf_counter()
        result = func(*args, **kwargs or {})
        seconds = time.perf_counter() - started
        if func.namespace != "profiler":
            self.readings.append((seconds, _page_faults() - faults))
        return result


def time_job(name: str, threads: int, each_op: bool) -> TimedJob:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return run_observed(Script.parse(words(name)), _observe(name, threads, each_op))


def _observe(name: str, threads: int, each_op: bool) -> Generator[None, None, TimedJob]:
    for _ in range(_WARM_UP_STEPS):
        yield
    steps: list[tuple[float, int]] = []
    until = time.perf_counter() + _STEP_SECONDS
    while len(steps) < _STEPS or time.perf_counter() < until:
        faults, started = _page_faults(), time.perf_counter()
        yield
        steps.append((time.perf_counter() - started, _page_faults() - faults))
    seconds, page_faults = map(statistics.median, zip(*steps, strict=True))
    return TimedJob(
        name=name,
        cpu_name=cpu_name(),
        threads=threads,
        versions={"python": platform.python_version(), "system": platform.platform(), "torch": str(torch.__version__)},
        step_seconds=seconds,
        page_faults=page_faults,
        calls=(yield from _time_ops()) if each_op else (),
    )


def _time_ops() -> Generator[None, None, tuple[TimedCall, ...]]:
    with OpStream(_CPU) as stream:
        yield
    steps: list[list[tuple[float, int]]] = []
    until = time.perf_counter() + _TRACED_SECONDS
    while len(steps) < _TRACED_STEPS or time.perf_counter() < until:
        with _OpClock() as clock:
            yield
        steps.append(clock.readings)
    trace, by_call = Trace(), defaultdict(list)
    for call, reading in zip(stream.calls, np.median(steps, axis=0), strict=True):
        by_call[trace.call_id(call)].append(reading)
    return tuple(
        TimedCall(trace.calls[index], len(readings), *np.mean(readings, axis=0).round(8).tolist())
        for index, readings in by_call.items()
    )


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
