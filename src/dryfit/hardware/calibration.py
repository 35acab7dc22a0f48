"""What was measured of this machine."""

from msgspec import Struct


class GpuCalibration(Struct, frozen=True, kw_only=True):
    """Each is the measured rate over the rate that the data sheet predicts."""

    fp32: float = 1.0
    tensor: float = 1.0
    memory: float = 1.0
    launch: float = 1.0


class Calibration(Struct, frozen=True, kw_only=True):
    gpu: GpuCalibration | None = None
