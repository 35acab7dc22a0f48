"""Really run a script for some steps: its peak of memory, its step time, and the calls of one step."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dryfit.calibrate.op_stream import OpStream
from dryfit.calibrate.peaks import watch_peaks
from dryfit.calibrate.readings import JobReading, Memory
from dryfit.calibrate.timing import stopwatch
from dryfit.errors import ScriptError
from dryfit.script.command import Script
from dryfit.script.execution import run_as_main

# Enough for the optimizer to make its state, and for the allocator's cache to settle.
_WARM_UP_STEPS = 5

Result = TypeVar("Result")


class _Observed(BaseException):
    """Ends the script, past any ``except Exception`` of its own."""

    def __init__(self, result: Any) -> None:
        self.result = result


def run_job(script: Script, device: torch.device, timed_seconds: float) -> JobReading:
    with watch_peaks(device) as read_peaks:
        return run_observed(script, _observe(device, timed_seconds, read_peaks))


def run_observed(script: Script, observer: Generator[None, None, Result]) -> Result:
    """Takes over this process. The script runs one step, from a call of its model to the next, at each yield."""

    def advance() -> None:
        try:
            next(observer)
        except StopIteration as finished:
            raise _Observed(finished.value) from None

    _before_each_pass(advance)
    try:
        run_as_main(script, None)
    except _Observed as observed:
        result: Result = observed.result
        return result
    raise ScriptError(f"{script.target} ended before it had run enough steps to be measured.")


def _observe(
    device: torch.device, timed_seconds: float, read_peaks: Callable[[], Memory]
) -> Generator[None, None, JobReading]:
    """No measurement overlaps another, which it would disturb."""
    for _ in range(_WARM_UP_STEPS):
        yield
    memory = read_peaks()
    step = yield from stopwatch(device, timed_seconds)
    # Compiled kernels bypass the dispatcher, and a dry run too records compiled code as it is written.
    with torch.compiler.set_stance("force_eager"), OpStream(device) as stream:
        yield
    return JobReading(step, memory, stream.counted())


def _before_each_pass(callback: Callable[[], None]) -> None:
    """The model is the first module to be called. A hook that stayed on every module would slow the step."""

    def adopt(model: nn.Module, _inputs: object) -> None:
        search.remove()
        model.register_forward_pre_hook(lambda *_: callback())
        callback()

    search = register_module_forward_pre_hook(adopt)
