"""What one core of a CPU does in a second, and what some cores draw from its caches and memory."""

from typing import NamedTuple

import numpy as np

from dryfit.hardware.calibration import CpuCalibration
from dryfit.hardware.local_cpu import is_desktop
from dryfit.hardware.specs import Cpu
from dryfit.predict.cpu_constants import CpuConstants
from dryfit.predict.cpu_loops.loop import Code
from dryfit.predict.cpu_loops.rules import PRECISIONS
from dryfit.predict.table import Floats

# AVX2 with two FMA units. Most of ATen is built for no more, and MKL uses no more on AMD's CPUs.
_AVX2_FLOPS_PER_CYCLE = 32
_AVX512_FLOPS_PER_CYCLE = 64
# Intel's server CPUs, whose caches and memory are far from any one core.
_MESHES = ("broadwell", "skylake", "cascade-lake", "ice-lake", "sapphire-rapids", "emerald-rapids", "granite-rapids")
_SLOWED_BY_AVX512 = ("skylake", "cascade-lake")


class CpuRates(NamedTuple):
    operation_seconds: Floats
    """On one core, by code and then by precision."""
    most_threads: Floats
    """By code."""
    cache_bytes: float
    core_cache_bytes_per_second: float
    core_memory_bytes_per_second: float
    memory_bytes_per_second: float
    cache_bytes_per_second: float
    """These two are the most that all the cores draw together."""
    fork_seconds: float
    unmap_seconds: float
    refetch_seconds: float


def cpu_rates(cpu: Cpu, cores: float, measured: CpuCalibration, model: CpuConstants) -> CpuRates:
    memory = model.memory
    reach = 1e9 * cpu.scalar_speed * (memory.mesh_share if cpu.architecture in _MESHES else 1)
    channels = 1e9 * cpu.memory_gb_per_second * _claimed_sockets(cpu, cores, memory.slice_burst)
    return CpuRates(
        operation_seconds=np.array([_operation_seconds(code, cpu, measured, model) for code in Code]),
        # On AMD's CPUs, MKL leaves thin products to one thread.
        most_threads=np.array([1 if code is Code.THIN_PRODUCT and _is_amd(cpu) else max(cores, 1) for code in Code]),
        cache_bytes=2**20 * cpu.l3_mib * _claimed_sockets(cpu, cores, memory.cache_burst),
        core_cache_bytes_per_second=reach * memory.cache_gb_per_second * measured.cache,
        core_memory_bytes_per_second=reach * memory.core_gb_per_second * measured.memory,
        memory_bytes_per_second=channels * memory.socket_share * measured.memory,
        cache_bytes_per_second=channels * memory.fabric_ratio * measured.cache,
        fork_seconds=model.threads.fork_seconds / measured.fork,
        unmap_seconds=memory.unmap_seconds / (cpu.scalar_speed * _paging_speed(cpu, measured, model)),
        refetch_seconds=memory.refetch_seconds / (cpu.scalar_speed * measured.host),
    )


def _claimed_sockets(cpu: Cpu, cores: float, burst: float) -> float:
    """A slice of a socket gets more than its share, since its neighbours seldom all want theirs."""
    sockets = max(cores, 1) / cpu.cores
    return max(sockets, min(sockets * burst, 1))


def _operation_seconds(code: Code, cpu: Cpu, measured: CpuCalibration, model: CpuConstants) -> list[float]:
    name = code.name.lower()
    if name in model.peak_shares:
        share = model.peak_shares[name]
        return [1 / (share * _peak_flops(code, precision, cpu, measured, model)) for precision in PRECISIONS]
    if name in model.vector_seconds:
        seconds = _vector_seconds(code, cpu, measured, model)
    elif name in model.setup_seconds:
        seconds = model.setup_seconds[name] / measured.host
    elif code is Code.PAGE_FAULT:
        seconds = model.scalar_seconds[name] / _paging_speed(cpu, measured, model)
    else:
        seconds = model.scalar_seconds[name] / measured.scalar
    return [seconds / cpu.scalar_speed] * len(PRECISIONS)


def _paging_speed(cpu: Cpu, measured: CpuCalibration, model: CpuConstants) -> float:
    """A server's CPU is taken to be under a hypervisor, whose own page tables make each fault dearer."""
    return measured.page_faults / (model.memory.bare_metal_share if is_desktop(cpu.name) else 1)


def _vector_seconds(code: Code, cpu: Cpu, measured: CpuCalibration, model: CpuConstants) -> float:
    narrowness = max(_AVX2_FLOPS_PER_CYCLE / cpu.flops_per_cycle["fp32"], 1)
    name = code.name.lower()
    if code not in (Code.VECTOR_MATH, Code.ROOT):
        return narrowness * model.vector_seconds[name] / measured.vector
    # Elsewhere these functions are as quick as torch's own.
    return narrowness * model.vector_seconds[name if _is_amd(cpu) else "transcendental"] / measured.vector_math


def _peak_flops(code: Code, precision: str, cpu: Cpu, measured: CpuCalibration, model: CpuConstants) -> float:
    """torch sends fp32 and fp64 products to the BLAS, and all else to oneDNN."""
    hertz, fp32 = 1e9 * cpu.all_core_ghz, cpu.flops_per_cycle["fp32"]
    if cpu.architecture in _SLOWED_BY_AVX512 and fp32 >= _AVX512_FLOPS_PER_CYCLE:
        hertz *= model.threads.avx512_clock_share
    blas = hertz * (min(fp32, _AVX2_FLOPS_PER_CYCLE) if _is_amd(cpu) else fp32) * measured.matrix
    if precision == "fp32":
        return blas if code is Code.BLAS else hertz * fp32 * measured.convolution
    if precision == "fp64":
        return blas / 2
    factor = measured.bf16 if precision == "bf16" or precision in cpu.flops_per_cycle else 1
    if precision in cpu.flops_per_cycle:
        return hertz * cpu.flops_per_cycle[precision] * factor
    if precision == "bf16" and fp32 >= _AVX512_FLOPS_PER_CYCLE:
        return hertz * fp32 / model.emulation.bf16_slowdown * factor
    return hertz * min(fp32, _AVX2_FLOPS_PER_CYCLE) / model.emulation.plain_slowdown * factor


def _is_amd(cpu: Cpu) -> bool:
    return cpu.architecture.startswith("zen")
