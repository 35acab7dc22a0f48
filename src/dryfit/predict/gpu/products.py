"""The arithmetic of matrix products and convolutions, cut into tiles that run in waves."""

import numpy as np

from dryfit.predict.gpu.model import GpuModel
from dryfit.predict.gpu.rates import Rates
from dryfit.predict.gpu.streaming import issue_seconds
from dryfit.predict.kernels.kernel import CONVOLUTIONS, Family
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.table import ELEMENT_BYTES, Floats, KernelTable, Mask


def product_seconds(table: KernelTable, on_tensor_cores: Mask, rates: Rates, model: GpuModel) -> Floats:
    """For a table of tiled kernels alone."""
    grouped = table.among(*CONVOLUTIONS) & (table.batch > 1)
    seconds = _best_tiling(table, on_tensor_cores, rates, model) / _library_share(table, on_tensor_cores, rates, model)
    # Groups too narrow to fill a tile have kernels of their own.
    direct = issue_seconds(Routine.NARROW_GROUPS, table.elements, table.flops, 0, rates, model)
    shares = np.where(table.gradient > 0, model.convolutions.grouped_gradient_share, model.convolutions.grouped_share)
    return np.where(grouped, np.minimum(seconds / shares, direct), seconds)


def _library_share(table: KernelTable, on_tensor_cores: Mask, rates: Rates, model: GpuModel) -> Floats:
    shares = model.convolutions
    plain = shares.plain_share * np.where(table.among(Family.WINOGRAD), shares.winograd_speedup, 1)
    tensor = rates.generation.convolution_share * np.where(
        table.among(Family.WINOGRAD), shares.tensor_winograd_speedup, 1
    )
    direction = np.array([1, shares.input_gradient_share, shares.weight_gradient_share])[table.gradient]
    convolution = np.where(on_tensor_cores, tensor, plain) * direction
    return np.where(table.among(*CONVOLUTIONS), convolution, 1)


def _best_tiling(table: KernelTable, on_tensor_cores: Mask, rates: Rates, model: GpuModel) -> Floats:
    """Tiles are padded at the edges, and each multiprocessor takes one at a time.

    Small tiles fill the waves better but load more for each operation. Where tiles are too few, the depth is
    split among blocks.
    """
    tiling, count = model.products, rates.multiprocessors
    longer, shorter = np.maximum(table.rows, table.columns), np.minimum(table.rows, table.columns)
    batched_fp32 = table.among(Family.MATMUL) & (table.batch > 1) & ~on_tensor_cores
    least_side = np.where(batched_fp32, rates.generation.batched_fp32_side, 1)
    longer, shorter = (np.ceil(side / least_side) * least_side for side in (longer, shorter))
    depth = np.maximum(table.depth * np.where(on_tensor_cores, table.padding, 1), 1)
    height, width = np.array(tiling.tiles, np.float64).T[:, :, np.newaxis]
    tiles = np.maximum(np.ceil(longer / height) * np.ceil(shorter / width) * table.batch, 1)
    splits = np.maximum(np.minimum(np.floor(count / tiles), depth / tiling.split_depth), 1)
    filled_waves = np.maximum(tiles * splits / count, 1)
    waves = filled_waves + tiling.idle_wave_share * (np.ceil(filled_waves) - filled_waves)
    steps = depth / splits + np.where(on_tensor_cores, tiling.tensor_pipeline_depth, tiling.plain_pipeline_depth)
    per_product, per_operand = _step_seconds(table, on_tensor_cores, rates, model)
    multiplying, loading = height * width * per_product, (height + width) * per_operand
    seconds: Floats = (waves * steps * np.sqrt(multiplying * multiplying + loading * loading)).min(axis=0)
    return seconds + tiling.start_seconds


def _step_seconds(table: KernelTable, on_tensor_cores: Mask, rates: Rates, model: GpuModel) -> tuple[Floats, Floats]:
    """What one multiprocessor takes to multiply and add once, and to fetch one operand."""
    generation, aligned = rates.generation, table.alignment_bytes == 16
    tensor_flops = rates.tensor_flops[table.precision] * np.where(aligned, 1, generation.portable_share)
    per_product = (
        2 * rates.multiprocessors / np.where(on_tensor_cores, tensor_flops, rates.plain_flops[table.precision])
    )
    unaligned_feed = model.products.unaligned_bytes_per_cycle * np.sqrt(table.alignment_bytes / 2)
    feed = np.where(aligned, generation.tile_bytes_per_cycle, unaligned_feed)
    from_l2 = np.array(ELEMENT_BYTES)[table.precision] * rates.multiprocessors / (feed * rates.cycles_per_second)
    return per_product, np.where(on_tensor_cores, from_l2, per_product * model.products.plain_half_rate_side / 2)
