"""A plain roofline for TPUs, whose compiler and matrix units no measurement here describes."""

import numpy as np

from dryfit.hardware.specs import Gpu
from dryfit.predict.gpu.model import Generation
from dryfit.predict.kernels.kernel import PRODUCTS, Family
from dryfit.predict.table import KernelCosts, KernelTable


def tpu_costs(table: KernelTable, tpu: Gpu, shares: Generation) -> KernelCosts:
    """XLA multiplies matrices in bf16 whatever their type, unless it is told otherwise."""
    matrix, vector = (
        tpu.tflops.get("bf16", tpu.tflops["fp32"]) * shares.tensor_share,
        tpu.tflops["fp32"] * shares.fp32_share,
    )
    launches = table.launches * ~table.among(Family.TRANSFER)
    compute = launches * table.flops / (1e12 * np.where(table.among(*PRODUCTS), matrix, vector))
    memory = launches * table.moved_bytes / (1e9 * tpu.memory_gb_per_second * shares.memory_share)
    return KernelCosts(np.zeros_like(compute), compute * (compute > memory), memory * (compute <= memory))
