"""The arithmetic of fused attention: each block of queries walks through the keys."""

import numpy as np

from dryfit.hardware.specs import Gpu
from dryfit.predict.gpu.model import GpuModel
from dryfit.predict.gpu.rates import Rates
from dryfit.predict.kernels.kernel import Family
from dryfit.predict.table import Floats, KernelTable

_FIRST_WITH_FLASH = (8, 0)
# The major capabilities on which sdp_utils.cpp puts cuDNN first.
_CUDNN_FIRST = (9, 10)
_QUERIES_PER_BLOCK = 128
_KEYS_PER_BLOCK = 64
# Kernels are built for heads whose width is a multiple of 32, and the table's depth is that of two heads.
_DEPTH_STEP = 64


def has_flash(gpu: Gpu) -> bool:
    return (gpu.cuda_capability or _FIRST_WITH_FLASH) >= _FIRST_WITH_FLASH


def attention_seconds(table: KernelTable, gpu: Gpu, rates: Rates, model: GpuModel) -> Floats:
    """For a table of attention kernels alone."""
    constants = model.attention
    blocks = np.maximum(np.ceil(table.rows / _QUERIES_PER_BLOCK) * table.batch, 1)
    # In decoding, blocks that are too few share out the keys.
    spare = np.minimum(rates.multiprocessors / blocks, table.columns / model.products.split_depth)
    splits = np.where(table.rows <= _QUERIES_PER_BLOCK, np.maximum(spare, 1), 1)
    scores = _QUERIES_PER_BLOCK * np.ceil(table.columns / splits / _KEYS_PER_BLOCK) * _KEYS_PER_BLOCK
    multiplying = 2 * np.ceil(table.depth / _DEPTH_STEP) * _DEPTH_STEP / _flops_per_second(table, gpu, rates, model)
    softmax = constants.score_cycles / rates.cycles_per_second
    per_block = scores * np.hypot(multiplying, softmax) + constants.block_cycles / rates.cycles_per_second
    passes = table.flops / np.maximum(2 * table.rows * table.columns * table.depth * table.batch, 1)
    # Blocks differ in length, so the last ones run beside idle multiprocessors.
    seconds: Floats = (blocks * splits + rates.multiprocessors) * per_block * passes
    return seconds / np.where(table.gradient > 0, constants.backward_share, 1)


def _flops_per_second(table: KernelTable, gpu: Gpu, rates: Rates, model: GpuModel) -> Floats:
    constants, is_fp32 = model.attention, table.has_precision("fp32")
    # fp32 is done as three TF32 products, whatever the flags say.
    tensor = rates.tensor_flops[table.precision] / np.where(is_fp32, 3, 1)
    efficient = table.among(Family.EFFICIENT_ATTENTION) | is_fp32 | (not has_flash(gpu))
    portable = np.where(efficient, constants.efficient_share, constants.flash_share) * rates.generation.portable_share
    prefers_cudnn = (table.prefers_cudnn > 0) & ((gpu.cuda_capability or (0,))[0] in _CUDNN_FIRST)
    by_cudnn = table.among(Family.CUDNN_ATTENTION) & ~efficient | prefers_cudnn
    share = np.where(by_cudnn, constants.cudnn_share, portable)
    return np.maximum(tensor * share, rates.plain_flops[table.precision] * constants.efficient_share)
