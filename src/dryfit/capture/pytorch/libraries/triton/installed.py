"""Patch the real Triton, where it would compile a kernel, time one or look for a driver."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from dryfit.capture.pytorch.libraries.triton.absent import Driver
from dryfit.capture.pytorch.libraries.triton.launch import record
from dryfit.script.patching import wrap


def install(triton: ModuleType) -> None:
    if "runtime" not in vars(triton):  # the stand-in, or a user's own module
        return

    def run(_compile: Any, kernel: Any, *args: Any, grid: Any, warmup: bool = False, **options: Any) -> Any:
        if not warmup:
            record(kernel.fn, grid, args, options)
        return SimpleNamespace(n_regs=32, n_spills=0, metadata=SimpleNamespace(shared=0), _init_handles=lambda: None)

    def tune(choose: Callable[..., Any], tuner: Any, *args: Any, **options: Any) -> Any:
        tuner.configs = tuner.configs[:1]  # they all do the same work, and a lone one is not timed
        return choose(tuner, *args, **options)

    wrap(triton.runtime.JITFunction, "run", run)
    wrap(triton.runtime.Autotuner, "run", tune)
    triton.runtime.driver.set_active(Driver())
