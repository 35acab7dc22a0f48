"""The constants of the CPU's model and of the host's. ``data/cpu.toml`` gives each one's value and meaning."""

import tomllib
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct


class Memory(Struct, frozen=True, forbid_unknown_fields=True):
    core_gb_per_second: float
    cache_gb_per_second: float
    mesh_share: float
    socket_share: float
    fabric_ratio: float
    slice_burst: float
    cache_burst: float
    private_cache_mib: float
    refault_share: float
    unmap_seconds: float
    bare_metal_share: float
    refetch_seconds: float


class Threads(Struct, frozen=True, forbid_unknown_fields=True):
    fork_seconds: float
    serial_share: float
    avx512_clock_share: float
    hyperthread_worth: float


class Emulation(Struct, frozen=True, forbid_unknown_fields=True):
    plain_slowdown: float
    bf16_slowdown: float


class Dispatch(Struct, frozen=True, forbid_unknown_fields=True):
    view_seconds: float
    op_seconds: float
    graph_node_seconds: float
    backward_seconds: float
    optimizer_seconds: float
    list_member_seconds: float
    cast_seconds: float
    module_seconds: float
    pass_seconds: float
    compiled_seconds: float


class CpuConstants(Struct, frozen=True, forbid_unknown_fields=True):
    peak_shares: dict[str, float]
    vector_seconds: dict[str, float]
    scalar_seconds: dict[str, float]
    setup_seconds: dict[str, float]
    """These four are by the lower-case name of a ``Code``."""
    memory: Memory
    threads: Threads
    emulation: Emulation
    dispatch: Dispatch
    probe_speedups: dict[str, float]


@cache
def cpu_constants() -> CpuConstants:
    text = files("dryfit.predict").joinpath("data/cpu.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), CpuConstants)
