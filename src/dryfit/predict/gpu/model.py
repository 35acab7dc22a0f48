"""The GPU model's constants. ``make fit`` writes their values, from the priors in accuracy/gpu_priors.toml."""

from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from dryfit.hardware.calibration import GpuCalibration
from dryfit.hardware.specs import Gpu


class Constants(Struct, frozen=True, forbid_unknown_fields=True): ...


class Generation(Constants, frozen=True):
    """Cards with the same multiprocessor. Rates are for one of those."""

    since_capability: tuple[int, int] | None = None
    """``None`` for other vendors, whose generations go by the name of their architecture."""
    measured: bool = True
    """Some card of it was in the fit."""
    assumed_rates: tuple[str, ...] = ()
    """The fields of ``KernelDoubts`` whose kernels were timed on no card of it."""
    memory_share: float = 0.9
    """Of the data sheet's bandwidth, for a plain copy."""
    fp32_share: float = 0.9
    tensor_share: float = 0.9
    """Both are of the data sheet's peak, for the inner loop of a product with power to spare."""
    fp32_tflops_at_3_watts: float = 1e3
    tensor_tflops_at_3_watts: float = 1e3
    """Both are what the power limit sustains where each multiprocessor may draw 3 W. The second is for fp16."""
    tile_bytes_per_cycle: float = 40.0
    """How fast a product's tiles are fed from L2."""
    batched_fp32_side: int = 1
    """cuBLAS has no smaller tile for batches of fp32 products."""
    issue_speed: float = 1.0
    """How fast it gets through a routine's cycles, with the A100 as 1."""
    convolution_share: float = 1.0
    """What cuDNN reaches of cuBLAS's rate on tensor cores."""
    portable_share: float = 1.0
    """What kernels written for Ampere's matrix instructions reach of the tensor cores' rate."""


class RoutineCost(Constants, frozen=True):
    """Cycles are those of one multiprocessor."""

    bandwidth_share: float = 1.0
    """Of a plain copy's."""
    element_cycles: float = 0.0
    flop_cycles: float = 0.0
    block_cycles: float = 0.0


class Kernels(Constants, frozen=True):
    launch_seconds: float
    """The gap between two kernels, with the time to fill and drain the multiprocessors."""
    overlap: float
    """Arithmetic and traffic combine as a norm of this order: 1 adds them, and infinity takes the longer."""
    power_exponent: float
    """A power-limited rate grows as this power of the watts, since a lower clock needs a lower voltage."""
    l2_useful_share: float
    """A kernel that moves this share of L2's size finds half of its fresh data there."""
    l2_bytes_per_cycle: float
    blocks_to_fill: float
    """With this many blocks for each multiprocessor, half of its time goes in waiting for loads."""


class Products(Constants, frozen=True):
    tiles: tuple[tuple[int, int], ...]
    plain_half_rate_side: float
    """On plain cores, the side of a square tile that spends as long moving operands as multiplying."""
    plain_pipeline_depth: float
    tensor_pipeline_depth: float
    """Starting a tile and storing it cost as much as this much more depth."""
    split_depth: float
    """The least depth that a block gets when a product is split along it."""
    start_seconds: float
    """Filling the pipelines of the first wave, and draining those of the last."""
    idle_wave_share: float
    """How much of the last wave's unused room is lost."""
    unaligned_bytes_per_cycle: float
    """How fast tiles are fed with 2-byte loads. It grows with the square root of their width."""
    fp8_share: float
    """Of twice the fp16 rate."""


class Convolutions(Constants, frozen=True):
    plain_share: float
    winograd_speedup: float
    tensor_winograd_speedup: float
    """On plain cores and on tensor cores: what the transforms leave of the 2.25 to 4 times fewer multiplications."""
    input_gradient_share: float
    weight_gradient_share: float
    grouped_share: float
    grouped_gradient_share: float
    """These four are of the rate of a dense forward convolution."""


class Attention(Constants, frozen=True):
    flash_share: float
    efficient_share: float
    cudnn_share: float
    backward_share: float
    score_cycles: float
    """Scaling, masking and exponentiating one score."""
    block_cycles: float
    """Loading a block of queries and storing its result."""


class Driver(Constants, frozen=True):
    """Seconds are the host's, at scalar speed 1."""

    launch_seconds: float
    cublas_seconds: float
    cudnn_seconds: float
    """Descriptors and the choice of an algorithm, for each call."""
    transfer_seconds: float
    pinned_link_share: float
    pageable_gb_per_second: float


class KernelDoubts(Constants, frozen=True):
    """Each is the logarithm of the factor within which nine steps in ten fall, if made of that kind alone."""

    fp32_products: float
    tensor_products: float
    convolutions: float
    narrow_convolutions: float
    attention: float
    plain_sweeps: float
    other_sweeps: float
    generated: float
    unmeasured: float


class GpuModel(Constants, frozen=True):
    kernels: Kernels
    products: Products
    convolutions: Convolutions
    attention: Attention
    driver: Driver
    doubts: KernelDoubts
    host_doubt: float
    """The same for time in which the GPU waits for the host."""
    assumed_rate_doubt: float
    """The same for products at a rate that was only assumed."""
    routines: dict[str, RoutineCost]
    generations: dict[str, Generation]
    geforce: GpuCalibration = GpuCalibration()
    """How GeForce cards differ from the rest of their generation: they spend no bandwidth on ECC, and boost further."""
    devices: dict[str, GpuCalibration] = {}
    """For each card that was in the fit, how it differs from its generation."""

    def generation(self, gpu: Gpu) -> Generation:
        if gpu.cuda_capability is None:
            return (
                self.generations.get(gpu.architecture) or self.generations["tpu" if gpu.vendor == "google" else "cdna3"]
            )
        known = [each for each in self.generations.values() if each.since_capability]
        older = [each for each in known if each.since_capability and each.since_capability <= gpu.cuda_capability]
        return older[-1] if older else known[0]


@cache
def gpu_model() -> GpuModel:
    return msgspec.json.decode(files("dryfit.predict").joinpath("data/gpu.json").read_bytes(), type=GpuModel)
