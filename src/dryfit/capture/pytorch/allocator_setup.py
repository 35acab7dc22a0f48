"""Notice how the script sets up torch's caching allocator, and when it empties the cache."""

import os
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from dryfit.capture.guesses import Guesses
from dryfit.capture.pytorch.allocator_options import VARIABLES, blas_workspace_kib, options_in, with_options
from dryfit.instrument.scopes import Scopes
from dryfit.instrument.trace import Trace
from dryfit.records.graph import Call, Op
from dryfit.records.workload import EMPTY_CACHE, AllocatorSettings
from dryfit.script.patching import wrap


class AllocatorSetup:
    def __init__(self, trace: Trace, scopes: Scopes, guesses: Guesses) -> None:
        self._trace, self._scopes, self._guesses = trace, scopes, guesses
        self._settings: AllocatorSettings | None = None
        """``None`` until torch would have read the environment."""

    def install(self) -> None:
        wrap(os, "putenv", self._set_variable)
        wrap(torch._C, "_accelerator_setAllocatorSettings", lambda _original, text: self._set_options(text))
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
            wrap(module, "empty_cache", lambda _original: self._empty_cache())
            wrap(module, "_set_allocator_settings", lambda _original, env: self._set_options(env))
            wrap(module, "set_per_process_memory_fraction", self._set_fraction)

    def settings(self) -> AllocatorSettings:
        return replace(self._started(), blas_workspace_kib=blas_workspace_kib(os.environ))

    def _started(self) -> AllocatorSettings:
        if self._settings is None:
            self._settings = self._read(AllocatorSettings(), options_in(os.environ), "the environment:")
        return self._settings

    def _read(self, settings: AllocatorSettings, text: str, location: str | None = None) -> AllocatorSettings:
        try:
            return with_options(settings, text)
        except ValueError as error:
            self._guesses.add(f"torch will refuse the allocator options {text!r} ({error}), here ignored", location)
            return settings

    def _set_variable(self, putenv: Callable[..., None], name: str | bytes, value: str | bytes) -> None:
        """``os.environ`` still has the old value here."""
        if os.fsdecode(name) in VARIABLES and (self._settings or self._has_used_the_gpu()):
            self._started()
            self._guesses.add(f"{os.fsdecode(name)} is set after the GPU was first used, too late for torch to see it")
        putenv(name, value)

    def _set_options(self, text: str) -> None:
        self._settings = self._read(self._started(), text)

    def _set_fraction(self, _original: object, fraction: float, *_device: Any, **_options: Any) -> None:
        if not 0 < fraction <= 1:
            raise ValueError(f"The share of the GPU's memory must be above 0 and at most 1, not {fraction}")
        self._settings = replace(self._started(), per_process_memory_fraction=float(fraction))

    def _empty_cache(self) -> None:
        if self._has_used_the_gpu():
            # Giving memory back waits for the device.
            call = self._trace.call_id(Call(EMPTY_CACHE, kind="view", syncs=True))
            self._trace.ops.append(Op(call, self._scopes.current(on_host=False), (), ()))

    def _has_used_the_gpu(self) -> bool:
        return not all(allocation.on_host for allocation in self._trace.allocations)
