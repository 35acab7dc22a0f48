"""What each call costs on the cores of a machine. docs/cpu.md gives the method."""

import numpy as np

from dryfit.hardware.calibration import Calibration
from dryfit.hardware.specs import Cpu
from dryfit.predict.cpu_constants import CpuConstants, cpu_constants
from dryfit.predict.cpu_footprint import footprint_of
from dryfit.predict.cpu_loops.loop import PAGE_BYTES, Code
from dryfit.predict.cpu_loops.rules import LoopTable, tabulate
from dryfit.predict.cpu_rates import CpuRates, cpu_rates
from dryfit.predict.memo import by_identity
from dryfit.predict.table import Floats, KernelCosts
from dryfit.records.graph import Graph

_UNCALIBRATED = Calibration()
_IS_SETUP = np.array([code.name.endswith("_SETUP") for code in Code])


@by_identity(2048)
def cpu_call_costs(graph: Graph, cpu: Cpu, cores: float, calibration: Calibration | None) -> KernelCosts:
    """For each of the graph's calls. torch runs a thread on each physical core."""
    model, table, footprint = cpu_constants(), loop_table(graph, cores < 2), footprint_of(graph)
    # glibc gives the top of its heap back to the system when a step ends, and faults it in again in the next.
    refaults = table.heap_bytes / PAGE_BYTES * footprint.loose_share * model.memory.refault_share
    return call_costs(table, refaults, footprint.live_bytes, _rates(cpu, cores, calibration), model)


@by_identity(128)
def loop_table(graph: Graph, one_thread: bool) -> LoopTable:
    return tabulate(graph.calls, one_thread)


@by_identity(256)
def _rates(cpu: Cpu, cores: float, calibration: Calibration | None) -> CpuRates:
    return cpu_rates(cpu, cores, (calibration or _UNCALIBRATED).cpu, cpu_constants())


def call_costs(
    table: LoopTable, refaults: Floats, live_bytes: float, rates: CpuRates, model: CpuConstants
) -> KernelCosts:
    """``refaults`` are each call's page faults beyond those in the table."""
    threads = np.clip(table.tasks, 1, rates.most_threads[table.code])
    speedup = _speedup(threads, model)
    working = table.operations * rates.operation_seconds[table.code, table.precision] / speedup
    is_setup, is_fault = _IS_SETUP[table.code], table.code == Code.PAGE_FAULT
    call_bytes = table.per_call(table.moved_bytes)
    moving = table.moved_bytes * _byte_seconds(call_bytes[table.call], threads, rates, model)
    starting = working * is_setup + table.forks * np.log2(threads) * rates.fork_seconds
    launch, compute, memory = (
        table.per_call(each) for each in KernelCosts.overlapping(starting, working * ~(is_setup | is_fault), moving)
    )
    faults = refaults + table.per_call(table.operations * is_fault)
    fault_seconds = (
        rates.operation_seconds[Code.PAGE_FAULT, 0] / _speedup(rates.most_threads[Code.PAGE_FAULT], model)
        + rates.unmap_seconds
    )
    # A kernel that sweeps a core's own cache leaves the interpreter's code and data to be fetched again.
    swept_bytes = np.minimum(call_bytes, live_bytes)
    refetching = rates.refetch_seconds * -np.expm1(-swept_bytes / (2**20 * model.memory.private_cache_mib))
    return KernelCosts(launch + refetching, compute, memory + faults * fault_seconds)


def _speedup(threads: Floats | float, model: CpuConstants) -> Floats | float:
    return threads / (1 + model.threads.serial_share * (threads - 1))


def _byte_seconds(call_bytes: Floats, threads: Floats, rates: CpuRates, model: CpuConstants) -> Floats:
    """The core's own cache keeps up with any loop. What misses it comes from the shared cache or from memory."""
    private_bytes = 2**20 * model.memory.private_cache_mib * threads
    in_private, in_shared = (np.exp(-call_bytes / size) for size in (private_bytes, private_bytes + rates.cache_bytes))
    from_cache = np.minimum(rates.core_cache_bytes_per_second * threads, rates.cache_bytes_per_second)
    from_memory = np.minimum(rates.core_memory_bytes_per_second * threads, rates.memory_bytes_per_second)
    seconds: Floats = (in_shared - in_private) / from_cache + (1 - in_shared) / from_memory
    return seconds
