"""What ``dryfit machine`` reports."""

from typing import Literal

from msgspec import Struct

from dryfit.hardware.specs import Machine


class DeviceProfile(Struct, frozen=True, kw_only=True):
    device: Literal["cpu", "gpu"]
    basis: Literal["calibrated", "predicted"]
    memory_bytes: int
    fp32_tflops: float
    """Of a large matrix product."""
    half_dtype: Literal["bf16", "fp16"]
    half_tflops: float
    memory_gb_per_second: float
    """Of adding one large tensor to another."""
    most_trained_parameters: int
    """With AdamW in fp32, before any activations."""
    most_served_parameters: int
    """In half precision, likewise."""


class CalibrationStatus(Struct, frozen=True, kw_only=True):
    path: str
    measured_on: str | None = None
    torch_version: str | None = None
    unmeasured: tuple[str, ...] = ()
    ignored_because: str | None = None


class MachineProfile(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    machine: Machine
    devices: tuple[DeviceProfile, ...]
    """The one that plans use comes first."""
    calibration: CalibrationStatus
