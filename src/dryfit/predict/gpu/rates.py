"""The rates that a card sustains, from its data sheet and its generation."""

from math import prod
from typing import NamedTuple

import numpy as np

from dryfit.hardware.calibration import GpuCalibration
from dryfit.hardware.specs import Gpu
from dryfit.predict.gpu.model import Generation, GpuModel
from dryfit.predict.memo import by_identity
from dryfit.predict.table import PRECISIONS, Floats

_REFERENCE_WATTS = 3.0
_FIRST_WITH_INT8 = (7, 5)
# Clocks begin to sag a little before the power limit binds.
_THROTTLE_SHARPNESS = 8
# Tensor cores spend energy in step with the width of the type. Here fp32 stands for TF32.
_ENERGY = {"fp32": 2.0, "fp8": 0.5}


class Rates(NamedTuple):
    """Of the whole card. Arrays follow ``PRECISIONS``."""

    generation: Generation
    multiprocessors: int
    plain_flops: Floats
    tensor_flops: Floats
    """Zero where it has no units for the type."""
    cycles_per_second: float
    memory_bytes_per_second: float
    l2_bytes: float
    launch_seconds: float


@by_identity(256)
def sustained_rates(gpu: Gpu, model: GpuModel, measured: GpuCalibration | None) -> Rates:
    generation = model.generation(gpu)
    line = model.geforce if "GeForce" in gpu.name else None
    factors = [each for each in (line, model.devices.get(gpu.id), measured) if each]
    power = gpu.multiprocessors * (gpu.watts / gpu.multiprocessors / _REFERENCE_WATTS) ** model.kernels.power_exponent
    unthrottled = gpu.tflops.get("fp32_matrix", gpu.tflops["fp32"]) * generation.fp32_share
    fp32 = _throttled(unthrottled, power * generation.fp32_tflops_at_3_watts)
    fp64 = gpu.tflops.get("fp64", gpu.tflops["fp32"] / 64) * generation.fp32_share
    tensor = [_tensor_tflops(gpu, name, power, generation, model) for name in PRECISIONS]
    # Streaming kernels draw less power than products, so they lose less of their clock.
    clock_ghz = gpu.boost_ghz * (fp32 / unthrottled) ** 0.5
    return Rates(
        generation,
        gpu.multiprocessors,
        1e12
        * prod(each.fp32 for each in factors)
        * np.array([fp64 if name == "fp64" else fp32 for name in PRECISIONS]),
        1e12 * prod(each.tensor for each in factors) * np.array(tensor),
        1e9 * clock_ghz * gpu.multiprocessors,
        1e9 * gpu.memory_gb_per_second * generation.memory_share * prod(each.memory for each in factors),
        gpu.l2_mib * 2**20,
        model.kernels.launch_seconds / prod(each.launch for each in factors),
    )


def _tensor_tflops(gpu: Gpu, precision: str, power: float, generation: Generation, model: GpuModel) -> float:
    if precision == "int8":
        # From Turing on, tensor cores take twice as many bytes as halves.
        speedup = 2 if (gpu.cuda_capability or _FIRST_WITH_INT8) >= _FIRST_WITH_INT8 else 1
        return speedup * model.products.fp8_share * _tensor_tflops(gpu, "fp16", power, generation, model)
    if precision == "fp8" and "fp8" not in gpu.tflops:
        precision = "fp16"
    peak = 0 if precision == "fp64" else gpu.tflops.get("tf32" if precision == "fp32" else precision, 0)
    limit = power * generation.tensor_tflops_at_3_watts / _ENERGY.get(precision, 1.0)
    share = model.products.fp8_share if precision == "fp8" else 1.0
    return _throttled(peak * generation.tensor_share, limit) * share


def _throttled(rate: float, limit: float) -> float:
    return float(rate / (1 + (rate / limit) ** _THROTTLE_SHARPNESS) ** (1 / _THROTTLE_SHARPNESS))
