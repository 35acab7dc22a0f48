"""Peaks of memory, on the device and on the host, over a graph's whole trace."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit.hardware.specs import Gpu, Machine
from dryfit.predict import onednn
from dryfit.predict.allocator import MIN_BLOCK_BYTES, SMALL_BYTES, Pool, segment_bytes
from dryfit.predict.constants import constants
from dryfit.predict.kernels.kernel import CONVOLUTIONS, Family
from dryfit.predict.memo import by_identity
from dryfit.predict.table import Mask, kernel_table
from dryfit.records.estimate import PeakParts
from dryfit.records.graph import Graph
from dryfit.records.workload import Capture, GraphPhase, Loader

Integers = NDArray[np.int64]

# A job that would come closer than this to filling the GPU is replayed as if the GPU ended here, so that it
# keeps room to spare if freeing the cache can give it that.
_CROWDED_SHARE = 0.9


class Peaks(NamedTuple):
    """As in ``Estimate``."""

    allocated_bytes: int
    reserved_bytes: int
    needed_bytes: int
    host_bytes: int
    parts: PeakParts | None = None


class _Lifetimes(NamedTuple):
    size: Integers
    allocated_at: Integers
    freed_at: Integers

    def where(self, chosen: Mask) -> "_Lifetimes":
        return _Lifetimes(*(column[chosen] for column in self))

    def peak_bytes(self) -> int:
        order = self._order()
        return int(np.cumsum(np.concatenate([-self.size, self.size])[order]).max(initial=0))

    def events(self) -> list[tuple[int, int]]:
        """As the allocator's replay takes them."""
        order = self._order()
        sizes = np.concatenate([np.zeros_like(self.size), self.size])[order]
        return list(zip((order % max(len(self.size), 1)).tolist(), sizes.tolist(), strict=True))

    def _order(self) -> NDArray[np.intp]:
        """Of all the frees followed by all the allocations. Between two ops, frees come first."""
        return np.argsort(np.concatenate([self.freed_at, self.allocated_at]), kind="stable")


def peaks(capture: Capture, machine: Machine, workers: int | None) -> Peaks:
    each = [_phase_peaks(phase, capture.process_bytes, machine, workers) for phase in capture.phases]
    return max(each, key=lambda peak: peak.allocated_bytes)._replace(
        reserved_bytes=max(peak.reserved_bytes for peak in each),
        needed_bytes=max(peak.needed_bytes for peak in each),
        host_bytes=max(peak.host_bytes for peak in each),
    )


def _phase_peaks(phase: GraphPhase, process_bytes: int, machine: Machine, workers: int | None) -> Peaks:
    model = constants().process
    beside_tensors = process_bytes + sum(_loader_bytes(loader, workers) for loader in phase.loaders)
    all_bytes, on_host_bytes, _ = _live_peaks(phase.graph)
    if machine.gpu is None:
        heap_bytes = round(all_bytes * (1 + model.heap_slack))
        return Peaks(all_bytes, heap_bytes, heap_bytes + beside_tensors, heap_bytes + beside_tensors)
    host_bytes = beside_tensors + on_host_bytes + (model.cuda_runtime_mib << 20)
    return Peaks(*_device_peaks(phase, machine.gpu), host_bytes)


def _loader_bytes(loader: Loader, workers: int | None) -> int:
    count = loader.workers if workers is None else workers
    # DataLoader's default, for a loader that had no workers as written.
    in_flight = count * (loader.prefetch_batches or 2)
    copies = 2 if loader.pin_memory else 1
    return count * (constants().process.worker_mib << 20) + round(in_flight * copies * loader.batch_bytes)


@by_identity(256)
def _device_peaks(phase: GraphPhase, gpu: Gpu) -> tuple[int, int, int]:
    generation = constants().gpu.generation(gpu.capability)
    context, workspace = generation.context_mib << 20, generation.cublas_workspace_kib << 10
    handles = _cublas_handles(phase.graph)
    allocated = _live_peaks(phase.graph)[2] + handles * workspace
    fixed = _small_pool_bytes(phase) + handles * segment_bytes(workspace)
    large = _large_pool_bytes(phase, math.inf)
    room = gpu.memory_bytes * _CROWDED_SHARE - context - fixed
    if large > room and allocated + context <= gpu.memory_bytes:
        # Whole GiB, so that cards of nearly one size share a replay.
        large = _large_pool_bytes(phase, int(room) >> 30 << 30)
    return allocated, fixed + large, fixed + large + context


@by_identity(16)
def _cublas_handles(graph: Graph) -> int:
    """Each thread that multiplies matrices has a handle with a workspace. Autograd has its own thread."""
    table = kernel_table(graph)
    multiplies = table.per_call(table.among(Family.MATMUL, Family.RECURRENT)) > 0
    backward = any(scope.role == "backward" for scope in graph.scopes)
    return int(multiplies.any()) * (2 if backward else 1)


@by_identity(16)
def _buffers(graph: Graph) -> tuple[_Lifetimes, _Lifetimes, _Lifetimes]:
    """All buffers, those on the host, and those on the device in whole blocks."""
    alive = [b for b in graph.buffers if b.allocated_at < b.freed_at]
    columns = [[b.size_bytes for b in alive], [b.allocated_at for b in alive], [b.freed_at for b in alive]]
    size, allocated_at, freed_at = np.array(columns, np.int64)
    on_host = np.array([b.on_host for b in alive], np.bool_)
    every = _Lifetimes(size, allocated_at, freed_at)
    return every, every.where(on_host), every._replace(size=_in_blocks(size)).where(~on_host & (size > 0))


@by_identity(16)
def _live_peaks(graph: Graph) -> tuple[int, int, int]:
    every, host, device = _buffers(graph)
    with_scratch = _Lifetimes(*map(np.concatenate, zip(every, _cpu_scratch(graph), strict=True)))
    return with_scratch.peak_bytes(), host.peak_bytes(), device.peak_bytes()


def _cpu_scratch(graph: Graph) -> _Lifetimes:
    per_call = np.array([onednn.scratch_bytes(call) for call in graph.calls], np.int64)
    per_op = per_call[np.array([op.call for op in graph.ops], np.intp)]
    at = np.flatnonzero(per_op)
    return _Lifetimes(per_op[at], at, at + 1)


@by_identity(16)
def _requests(phase: GraphPhase) -> _Lifetimes:
    """The device's buffers, and the workspaces that libraries hold for one op each."""
    graph, table = phase.graph, kernel_table(phase.graph)
    skips_tensor_cores = table.among(*CONVOLUTIONS) & table.has_precision("fp32") & (not phase.tf32_convolution)
    per_call = np.zeros(table.calls, np.int64)
    np.maximum.at(per_call, table.call, (table.workspace_bytes * ~skips_tensor_cores).astype(np.int64))
    per_op = per_call[np.array([op.call for op in graph.ops], np.intp)]
    at = np.array(
        [i for i in np.flatnonzero(per_op).tolist() if not graph.scopes[graph.ops[i].scope].on_host], np.int64
    )
    workspaces = _Lifetimes(_in_blocks(per_op[at]), at, at + 1)
    return _Lifetimes(*map(np.concatenate, zip(_buffers(graph)[2], workspaces, strict=True)))


@by_identity(16)
def _small_pool_bytes(phase: GraphPhase) -> int:
    requests = _requests(phase)
    return Pool(small=True).replay(requests.where(requests.size <= SMALL_BYTES).events())


@by_identity(64)
def _large_pool_bytes(phase: GraphPhase, limit_bytes: float) -> int:
    requests = _requests(phase)
    return Pool(small=False, limit_bytes=limit_bytes).replay(requests.where(requests.size > SMALL_BYTES).events())


def _in_blocks(size: Integers) -> Integers:
    return -(-size // MIN_BLOCK_BYTES) * MIN_BLOCK_BYTES
