"""The peaks on a GPU: a graph's requests, replayed through the caching allocator."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dryfit.hardware.specs import Gpu
from dryfit.predict.allocator import SMALL_BYTES, new_pool, rounded
from dryfit.predict.memo import by_identity
from dryfit.predict.memory_constants import memory_constants
from dryfit.predict.memory_parts import parts_at
from dryfit.predict.memory_requests import OPTIONAL, Requests, demand_of
from dryfit.records.estimate import PeakParts
from dryfit.records.graph import Graph
from dryfit.records.workload import AllocatorSettings, GraphPhase

_DTYPE_OF_UNITS = {"fp16": "float16", "bf16": "bfloat16", "tf32": "float32"}


class DevicePeaks(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    needed_bytes: int
    parts: PeakParts


class _Setup(NamedTuple):
    """All that the replay takes from the script and the GPU. GPUs that agree on it share one."""

    settings: AllocatorSettings
    cudnn_benchmark: bool
    tensor_core_dtypes: tuple[str, ...]
    blas_workspaces: tuple[int, ...]


class _Replayed(NamedTuple):
    given: Requests
    """With the size of the block that each request got."""
    reserved_bytes: int


def device_peaks(phase: GraphPhase, gpu: Gpu, usable_bytes: float) -> DevicePeaks:
    """A job that would pass ``usable_bytes`` gives back its cache first, as torch does before it fails."""
    context_bytes = memory_constants().runtime(gpu).context_mib << 20
    allowed_bytes = phase.allocator.per_process_memory_fraction * gpu.memory_bytes
    allocated, reserved, parts = _job(phase, gpu).within(min(usable_bytes - context_bytes, allowed_bytes))
    # Past its allowance, a process needs a GPU on which that share is enough.
    over = math.ceil(reserved / phase.allocator.per_process_memory_fraction) if reserved > allowed_bytes else 0
    return DevicePeaks(allocated, reserved, max(reserved + context_bytes, over), parts)


def least_bytes(phase: GraphPhase, gpu: Gpu) -> int:
    """What the job would need of an allocator that wasted nothing. It takes no replay."""
    return _job(phase, gpu).least_bytes + (memory_constants().runtime(gpu).context_mib << 20)


def _job(phase: GraphPhase, gpu: Gpu) -> "_Job":
    runtime, convolved = memory_constants().runtime(gpu), demand_of(phase.graph).convolution_dtypes
    units = [name for name in _DTYPE_OF_UNITS if name in gpu.tflops and (name != "tf32" or phase.tf32_convolution)]
    blas_kib = phase.allocator.blas_workspace_kib
    setup = _Setup(
        phase.allocator,
        phase.cudnn_benchmark,
        tuple(_DTYPE_OF_UNITS[name] for name in units if _DTYPE_OF_UNITS[name] in convolved),
        ((runtime.blas_workspace_kib if blas_kib is None else blas_kib) << 10, runtime.blas_lt_workspace_kib << 10),
    )
    jobs = _jobs(phase.graph)
    if setup not in jobs:
        jobs[setup] = _Job(phase.graph, setup)
    return jobs[setup]


@by_identity(128)
def _jobs(_graph: Graph) -> dict[_Setup, "_Job"]:
    return {}


class _Job:
    def __init__(self, graph: Graph, setup: _Setup) -> None:
        demand = demand_of(graph)
        requests = demand.on_a_gpu(setup.tensor_core_dtypes, setup.blas_workspaces)
        self._graph, self._settings = graph, setup.settings
        self._requests = requests._replace(size=rounded(requests.size, setup.settings.roundup_power2_divisions))
        self._emptied_at = demand.emptied_at(setup.cudnn_benchmark)
        self._peaks: dict[float, tuple[int, int, PeakParts]] = {}
        self.least_bytes = self._requests.where(requests.buffer != OPTIONAL).peak_bytes()

    def within(self, limit_bytes: float) -> tuple[int, int, PeakParts]:
        """Allocated, reserved, and what the first is made of. A limit that cannot or need not be met is ignored."""
        if self.least_bytes > limit_bytes or self._limited_to(math.inf)[1] <= limit_bytes:
            return self._limited_to(math.inf)
        return self._limited_to(limit_bytes)

    def _limited_to(self, limit_bytes: float) -> tuple[int, int, PeakParts]:
        if limit_bytes not in self._peaks:
            small = self._small_pool
            large = self._replay(small=False, limit_bytes=limit_bytes - small.reserved_bytes)
            live_bytes = Requests.joined(small.given, large.given).live_bytes()
            position = int(live_bytes.argmax())
            allocated = int(live_bytes[position])
            parts = parts_at(self._graph, self._requests, position, allocated)
            self._peaks[limit_bytes] = allocated, small.reserved_bytes + large.reserved_bytes, parts
        return self._peaks[limit_bytes]

    @cached_property
    def _small_pool(self) -> _Replayed:
        return self._replay(small=True, limit_bytes=math.inf)

    def _replay(self, *, small: bool, limit_bytes: float) -> _Replayed:
        requests = self._requests.where((self._requests.size <= SMALL_BYTES) == small)
        optional = set(np.flatnonzero(requests.buffer == OPTIONAL).tolist())
        pool = new_pool(self._settings, small=small, limit_bytes=limit_bytes)
        pool.replay(requests.events(self._emptied_at), optional)
        given = np.zeros_like(requests.size)
        given[list(pool.blocks)] = [end - start for start, end in pool.blocks.values()]
        return _Replayed(requests._replace(size=given), pool.peak_bytes)
