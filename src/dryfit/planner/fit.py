"""Whether a job fits a machine. A wrong yes costs more than a wrong no, so some memory must stay free."""

from dryfit.hardware.specs import Machine
from dryfit.predict.memory import GPU_MARGIN
from dryfit.records.estimate import Estimate
from dryfit.units import format_bytes

__all__ = ["GPU_MARGIN", "RAM_MARGIN", "shortfall", "usable_bytes"]

# The operating system and the page cache live in RAM too.
RAM_MARGIN = 0.10


def usable_bytes(machine: Machine) -> int:
    """Of the device that runs the model."""
    return int(machine.gpu.memory_bytes * (1 - GPU_MARGIN) if machine.gpu else machine.ram_bytes * (1 - RAM_MARGIN))


def shortfall(estimate: Estimate, machine: Machine) -> str | None:
    """What is lacking, in words, or ``None`` if the job fits."""
    if machine.gpu is None:
        return _lack(max(estimate.needed_bytes, estimate.host_bytes), machine.ram_bytes, RAM_MARGIN, "RAM")
    on_gpu = _lack(estimate.needed_bytes, machine.gpu.memory_bytes, GPU_MARGIN, "GPU memory")
    return on_gpu or _lack(estimate.host_bytes, machine.ram_bytes, RAM_MARGIN, "RAM")


def _lack(needed_bytes: int, capacity_bytes: int, margin: float, memory: str) -> str | None:
    if needed_bytes <= capacity_bytes * (1 - margin):
        return None
    too_close = f", of which {margin:.0%} must stay free" if needed_bytes <= capacity_bytes else ""
    needed, capacity = format_bytes(needed_bytes), format_bytes(capacity_bytes)
    return f"needs {needed} of {memory} and there is {capacity}{too_close}"
