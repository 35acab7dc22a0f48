"""Put together what each kernel of a table costs."""

import numpy as np

from dryfit.hardware.calibration import GpuCalibration
from dryfit.hardware.specs import Gpu
from dryfit.predict.gpu.attention import attention_seconds
from dryfit.predict.gpu.model import GpuModel
from dryfit.predict.gpu.products import product_seconds
from dryfit.predict.gpu.rates import Rates, sustained_rates
from dryfit.predict.gpu.streaming import issue_seconds, overlapped, traffic_seconds
from dryfit.predict.gpu.tpu import tpu_costs
from dryfit.predict.kernels.kernel import ATTENTION, CONVOLUTIONS, PRODUCTS, TILED, Family
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.table import ELEMENT_BYTES, Floats, KernelCosts, KernelTable, Mask

# A conversion of the image, of the filter and of the result.
_RELAYOUT_LAUNCHES = 3


def gpu_costs(
    table: KernelTable,
    gpu: Gpu,
    model: GpuModel,
    *,
    tf32_matmul: bool = False,
    tf32_convolution: bool = True,
    measured: GpuCalibration | None = None,
) -> KernelCosts:
    """Transfers get their latency alone. Their bytes are for ``link_bytes_per_second``."""
    if gpu.vendor == "google":
        return tpu_costs(table, gpu, model.generation(gpu))
    rates = sustained_rates(gpu, model, measured)
    allows_tf32 = (
        table.among(Family.MATMUL) & tf32_matmul | table.among(Family.RECURRENT, *CONVOLUTIONS) & tf32_convolution
    )
    on_tensor_cores = (rates.tensor_flops[table.precision] > 0) & (allows_tf32 | ~table.has_precision("fp32"))
    transfers = table.among(Family.TRANSFER)
    compute = _compute_seconds(table, on_tensor_cores, gpu, rates, model)
    memory = traffic_seconds(table.routine, table.moved_bytes * ~transfers, table.cold_bytes, rates, model)
    busy = overlapped(compute, memory, model) * table.launches
    # A streaming kernel that is short of threads is still waiting for memory.
    by_arithmetic = (compute > memory) & table.among(*PRODUCTS, Family.DEPTHWISE, Family.NUMERICAL)
    # Tensor cores take images with channels last. Others are converted on the way in and on the way out.
    converted_bytes = table.relayout_bytes * on_tensor_cores
    launch = rates.launch_seconds * (1 + _RELAYOUT_LAUNCHES * (converted_bytes > 0))
    return KernelCosts(
        np.where(transfers, model.driver.transfer_seconds, launch) * table.launches,
        busy * by_arithmetic,
        busy * ~by_arithmetic + _relayout_seconds(table, converted_bytes, rates, model),
    )


def link_bytes_per_second(gpu: Gpu, model: GpuModel, *, pinned: bool) -> float:
    link = gpu.host_link_gb_per_second * model.driver.pinned_link_share
    return 1e9 * (link if pinned else min(link, model.driver.pageable_gb_per_second))


def _compute_seconds(table: KernelTable, on_tensor_cores: Mask, gpu: Gpu, rates: Rates, model: GpuModel) -> Floats:
    seconds = issue_seconds(table.routine, table.elements, table.flops, table.blocks, rates, model)
    double = table.has_precision("fp64")
    seconds[double] += table.flops[double] / rates.plain_flops[table.precision[double]]
    tiled, attention = table.among(*TILED), table.among(*ATTENTION)
    seconds[tiled] = product_seconds(table.only(*TILED), on_tensor_cores[tiled], rates, model)
    if attention.any():
        seconds[attention] = attention_seconds(table.only(*ATTENTION), gpu, rates, model)
    return seconds


def _relayout_seconds(table: KernelTable, converted_bytes: Floats, rates: Rates, model: GpuModel) -> Floats:
    seconds, chosen = np.zeros_like(converted_bytes), converted_bytes > 0
    elements = converted_bytes[chosen] / np.array(ELEMENT_BYTES)[table.precision[chosen]]
    seconds[chosen] = overlapped(
        issue_seconds(Routine.RELAYOUT, elements, 0, 0, rates, model),
        traffic_seconds(Routine.RELAYOUT, 2 * converted_bytes[chosen], 0, rates, model),
        model,
    )
    return seconds
