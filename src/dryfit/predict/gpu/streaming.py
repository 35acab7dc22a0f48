"""The two limits of a kernel that streams through memory: its traffic, and the cycles that its threads take."""

import numpy as np

from dryfit.predict.gpu.model import GpuModel
from dryfit.predict.gpu.rates import Rates
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.memo import by_identity
from dryfit.predict.table import Floats, Indices


def traffic_seconds(
    routine: Indices | Routine, moved_bytes: Floats, cold_bytes: Floats | float, rates: Rates, model: GpuModel
) -> Floats:
    """What the kernels before have just written is still in L2, if it is small."""
    crowding = moved_bytes / (rates.l2_bytes * model.kernels.l2_useful_share)
    cached_bytes = (moved_bytes - cold_bytes) / (1 + crowding * crowding)
    l2_rate = max(model.kernels.l2_bytes_per_cycle * rates.cycles_per_second, rates.memory_bytes_per_second)
    as_a_copy = cached_bytes / l2_rate + (moved_bytes - cached_bytes) / rates.memory_bytes_per_second
    seconds: Floats = as_a_copy / _costs(model)[0][routine]
    return seconds


def issue_seconds(
    routine: Indices | Routine,
    elements: Floats,
    flops: Floats | float,
    blocks: Floats | float,
    rates: Rates,
    model: GpuModel,
) -> Floats:
    """Where each row or channel gets one block, too few of them leave multiprocessors waiting."""
    _, per_element, per_flop, per_block = _costs(model)
    cycles = per_element[routine] * elements + per_flop[routine] * flops + per_block[routine] * blocks
    waiting = (blocks > 0) * model.kernels.blocks_to_fill * rates.multiprocessors / np.maximum(blocks, 1)
    seconds: Floats = cycles * (1 + waiting) / (rates.cycles_per_second * rates.generation.issue_speed)
    return seconds


def overlapped(compute: Floats, memory: Floats, model: GpuModel) -> Floats:
    order = model.kernels.overlap
    seconds: Floats = (compute**order + memory**order) ** (1 / order)
    return seconds


@by_identity(4)
def _costs(model: GpuModel) -> Floats:
    costs = (model.routines[routine.name.lower()] for routine in Routine)
    return np.array([(c.bandwidth_share, c.element_cycles, c.flop_cycles, c.block_cycles) for c in costs]).T
