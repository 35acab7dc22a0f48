"""What measuring yields. These records need no torch."""

from typing import Literal

from msgspec import Struct

from dryfit.records.graph import Call
from dryfit.records.workload import GpuView

Precision = Literal["fp32", "tf32", "bf16", "fp16"]

KERNEL_FAMILIES = (
    "overhead", "transfer", "attention", "convolution", "matmul", "norm",
    "softmax", "elementwise", "optimizer", "window", "lookup",
)  # fmt: skip


class Setup(Struct, frozen=True, kw_only=True, tag="setup", tag_field="kind"):
    """The hardware and software that were measured, as they describe themselves."""

    gpu: GpuView | None
    multiprocessors: int | None
    nvidia_smi: tuple[dict[str, str], ...]
    """Each card's driver, limits and memory in use, before anything ran."""
    cpu_name: str
    threads: int
    busy_cores: float
    """How many vCPUs other programs were using at the start."""
    versions: dict[str, str]


class Timing(Struct, frozen=True):
    """Wall seconds for one repeat, over several windows of back-to-back repeats."""

    median_seconds: float
    least_seconds: float
    most_seconds: float
    repeats_per_window: int


class Memory(Struct, frozen=True):
    """Peaks, in bytes. A CPU has only the first."""

    allocated_bytes: int
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    """All that is in use on the GPU outside torch's allocator."""


class JobReading(Struct, frozen=True, tag="job", tag_field="kind"):
    step: Timing
    memory: Memory
    calls: tuple[tuple[Call, int], ...]
    """Each distinct call of one steady step, with how often it ran."""


class KernelReading(Struct, frozen=True, kw_only=True, tag="kernel", tag_field="kind"):
    family: str
    name: str
    precision: Precision
    pinned: bool
    calls: tuple[Call, ...]
    """All that one repeat runs, in order."""
    wall: Timing
    host_seconds: float | None
    """On a GPU, the time to issue the calls. ``None`` if they cannot all be queued without waiting."""
    device_seconds: float | None
    """Likewise, the time to run them when all are already queued."""


class ProbeReading(Struct, frozen=True, tag="probe", tag_field="kind"):
    part: Literal["cpu", "gpu"]
    kernel: KernelReading
    """Named after the factor of a calibration that it measures."""
    others_vcpus: float
    """How many of the vCPUs that it could use were busy with other programs."""
    torch_version: str


class Gap(Struct, frozen=True, tag="gap", tag_field="kind"):
    """Something that was not measured."""

    name: str
    outcome: Literal["failed", "skipped"]
    reason: str


Reading = Setup | JobReading | KernelReading | ProbeReading | Gap
