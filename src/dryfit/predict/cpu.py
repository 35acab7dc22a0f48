"""What kernels cost on the cores of a machine."""

import numpy as np

from dryfit.hardware.calibration import Calibration
from dryfit.hardware.specs import Cpu
from dryfit.predict.constants import CpuConstants, constants
from dryfit.predict.kernels.kernel import ATTENTION, PRODUCTS, Family
from dryfit.predict.memo import by_identity
from dryfit.predict.table import PRECISIONS, Floats, KernelCosts, KernelTable, kernel_table
from dryfit.records.graph import Graph

# at::internal::GRAIN_SIZE elements, each read and written as fp32: ATen gives a thread no less.
_GRAIN_BYTES = 32_768 * 8
# The matrix libraries give a thread some tens of microseconds of work at least.
_GRAIN_FLOPS = 2e6


@by_identity(256)
def cpu_call_costs(graph: Graph, cpu: Cpu, cores: float, calibration: Calibration | None) -> KernelCosts:
    """For each of the graph's calls."""
    table = kernel_table(graph)
    return KernelCosts(*map(table.per_call, cpu_costs(table, cpu, cores, constants().cpu)))


def cpu_costs(table: KernelTable, cpu: Cpu, cores: float, model: CpuConstants) -> KernelCosts:
    """torch runs a thread on each physical core. Transfers are free, since the data is already there."""
    threads = np.clip(np.maximum(table.moved_bytes / _GRAIN_BYTES, table.flops / _GRAIN_FLOPS), 1, max(cores, 1))
    # Random numbers are drawn under the generator's lock.
    threads[table.among(Family.RANDOM)] = 1
    speedup = threads / (1 + model.scaling.serial_share * (threads - 1))
    launches = table.launches * ~table.among(Family.TRANSFER)
    bandwidth = _bytes_per_second(table, cpu, cores, speedup, model)
    costs = KernelCosts.overlapping(
        model.kernels.fork_seconds * np.log2(threads) * launches,
        table.flops / (_core_flops_per_second(table, cpu, model) * speedup) * launches,
        table.moved_bytes / (bandwidth * model.bandwidth.by_family()[table.family]) * launches,
    )
    # oneDNN reorders images into blocks of channels, and back.
    reordering = 2 * table.relayout_bytes / bandwidth
    page_faults = table.fresh_bytes / (1e9 * model.kernels.page_fault_gb_per_second * cpu.scalar_speed * speedup)
    return costs._replace(memory=costs.memory + reordering + page_faults * (launches > 0))


def _core_flops_per_second(table: KernelTable, cpu: Cpu, model: CpuConstants) -> Floats:
    """A type with no instructions of its own is widened to fp32."""
    fp32 = cpu.flops_per_cycle["fp32"]
    per_cycle = {"fp64": fp32 / 2} | cpu.flops_per_cycle
    matrix = np.array([per_cycle.get(name, fp32) for name in PRECISIONS])[table.precision]
    vector = min(fp32, model.scaling.vector_flops_per_cycle)
    if cpu.architecture.startswith("zen"):
        # torch sends fp32 products to MKL, which uses AVX-512 only on Intel's CPUs.
        matrix[table.among(Family.MATMUL, *ATTENTION) & table.has_precision("fp32")] = vector
    rows, columns, depth = (np.maximum(size, 1) for size in (table.rows, table.columns, table.depth))
    # Faster matrix units need larger products to hide the packing of their operands.
    packing = 1 + model.kernels.half_rate_side * matrix / fp32 * (1 / rows + 1 / columns + 1 / depth) / 3
    peak = 1e9 * cpu.all_core_ghz * np.where(table.among(*PRODUCTS), matrix / packing, vector)
    if "fp16" not in cpu.flops_per_cycle:
        # Neither MKL nor oneDNN takes these, which leaves torch's own plain loops.
        peak[table.among(*PRODUCTS) & table.has_precision("fp16")] /= model.kernels.emulated_fp16_slowdown
    return peak * model.compute.by_family()[table.family]


def _bytes_per_second(table: KernelTable, cpu: Cpu, cores: float, speedup: Floats, model: CpuConstants) -> Floats:
    sockets = cores / cpu.cores
    claimed_sockets = max(sockets, min(sockets * model.scaling.slice_burst, 1))
    channels = cpu.memory_gb_per_second * model.scaling.socket_bandwidth_share * claimed_sockets
    from_memory = np.minimum(model.kernels.core_gb_per_second * cpu.scalar_speed * speedup, channels)
    from_cache = model.kernels.cache_gb_per_second * cpu.scalar_speed * speedup
    cached = np.exp(-table.moved_bytes / (cpu.l3_mib * 2**20 * claimed_sockets))
    rate: Floats = 1e9 / (cached / from_cache + (1 - cached) / from_memory)
    return rate
