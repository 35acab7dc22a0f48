"""What was measured of this machine. Each factor is a measured rate over the rate that was predicted without it."""

from typing import Annotated

from msgspec import Meta, Struct

# No working device is this far from its relatives, so a file that says so is damaged.
LEAST_FACTOR, MOST_FACTOR = 1e-3, 1e3
Factor = Annotated[float, Meta(ge=LEAST_FACTOR, le=MOST_FACTOR)]


class CpuCalibration(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    matrix: Factor = 1.0
    """fp32 and fp64 products, by the BLAS."""
    convolution: Factor = 1.0
    """fp32 convolutions and LSTMs, by oneDNN."""
    bf16: Factor = 1.0
    vector: Factor = 1.0
    vector_math: Factor = 1.0
    """Roots, exponentials and the like, which MKL runs at very different speeds on Intel's CPUs and others."""
    scalar: Factor = 1.0
    cache: Factor = 1.0
    memory: Factor = 1.0
    page_faults: Factor = 1.0
    fork: Factor = 1.0
    """Starting and joining threads."""
    host: Factor = 1.0
    """Python, autograd and the dispatcher."""


class GpuCalibration(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    fp32: Factor = 1.0
    tensor: Factor = 1.0
    memory: Factor = 1.0
    launch: Factor = 1.0
    """How quickly the GPU gets through kernels that are too small for their work to matter."""


class Calibration(Struct, frozen=True, kw_only=True):
    cpu: CpuCalibration = CpuCalibration()
    gpu: GpuCalibration | None = None
