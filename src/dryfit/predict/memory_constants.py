"""The memory model's constants. ``data/memory.toml`` gives each one's value, meaning and source."""

from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from dryfit.hardware.specs import Gpu


class Process(Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    cuda_runtime_mib: int
    worker_mib: int
    heap_slack: float
    tpu_slack: float


class Runtime(Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    vendor: str
    since_capability: tuple[int, int]
    context_mib: int
    blas_workspace_kib: int
    blas_lt_workspace_kib: int = 0


class MemoryConstants(Struct, frozen=True, forbid_unknown_fields=True):
    process: Process
    runtimes: tuple[Runtime, ...]

    def runtime(self, gpu: Gpu) -> Runtime:
        latest_first = reversed(self.runtimes)
        return next(
            each for each in latest_first if each.vendor == gpu.vendor and each.since_capability <= gpu.capability
        )


@cache
def memory_constants() -> MemoryConstants:
    return msgspec.toml.decode(files("dryfit.predict").joinpath("data/memory.toml").read_bytes(), type=MemoryConstants)
