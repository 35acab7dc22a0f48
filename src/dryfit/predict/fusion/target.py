"""All that the compiler's choices depend on. Machines with the same target share a compiled graph."""

from typing import Literal, NamedTuple

from dryfit.hardware.specs import Machine

Device = Literal["cpu", "cuda", "rocm", "tpu"]
_DEVICE_OF_VENDOR: dict[str, Device] = {"nvidia": "cuda", "amd": "rocm", "google": "tpu"}


def device_of(machine: Machine) -> Device:
    return _DEVICE_OF_VENDOR[machine.gpu.vendor] if machine.gpu else "cpu"


class Target(NamedTuple):
    device: Device
    tf32: bool
    """Whether fp32 products may run on tensor cores."""

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def uses_triton(self) -> bool:
        return self.device in ("cuda", "rocm")
