"""Identify this machine's CPU, whether or not the catalog lists it."""

import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from dryfit.hardware import catalog
from dryfit.hardware.specs import Cpu

_UNKNOWN = Cpu(
    id="unlisted",
    name="unknown CPU",
    architecture="unknown",
    cores=8,
    threads_per_core=1,
    all_core_ghz=3.0,
    flops_per_cycle={"fp32": 32},
    memory_gb_per_second=60,
    l3_mib=16,
    scalar_speed=1.0,
    source="like a typical desktop CPU",
)
_ARM_PARTS = {"0xd0c": "neoverse-n1", "0xd40": "neoverse-v1", "0xd4f": "neoverse-v2"}
# Newest first: the extension that each generation introduced.
_INTEL_FLAGS = {
    "amx_fp16": "granite-rapids",
    "amx_bf16": "sapphire-rapids",
    "avx512_vbmi2": "ice-lake",
    "avx512_vnni": "cascade-lake",
    "avx512f": "skylake",
    "avx_vnni": "alder-lake",
    "avx2": "broadwell",
}
_INTEL_CLIENT_FLAGS = {"avx_vnni": "alder-lake", "avx512_vbmi2": "tiger-lake", "avx2": "skylake-client"}
# Servers' names have a "Core" too, after their number of them.
_DESKTOP_NAME = re.compile(r"(?<!-)\b(Core|Ryzen|Celeron|Pentium|Apple)\b(?! Processor)")


@cache
def local_cpu() -> Cpu:
    if sys.platform == "linux":
        return cpu_from_cpuinfo(Path("/proc/cpuinfo").read_text())
    name = platform.processor()
    if sys.platform == "darwin":
        name = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    return cpu_from_name(name.strip())


def cpu_from_name(name: str) -> Cpu:
    apple = re.match(r"Apple M(\d+)", name)
    return _listed_or_alike(name or _UNKNOWN.name, apple and ("apple-m4" if int(apple[1]) > 2 else "apple-m1"))


def cpu_from_cpuinfo(text: str) -> Cpu:
    lines = (line.partition(":") for line in text.partition("\n\n")[0].splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    name = fields.get("model name") or f"{platform.machine()} CPU"
    flags = set(fields.get("flags", "").split())
    cpu = _listed_or_alike(name, _architecture(fields, flags, is_desktop(name)))
    return replace(cpu, flops_per_cycle=_usable_flops(cpu, flags)) if flags else cpu


def is_desktop(name: str) -> bool:
    """Laptops count too."""
    return bool(_DESKTOP_NAME.search(name))


def _listed_or_alike(name: str, architecture: str | None) -> Cpu:
    return catalog.cpu_named(name) or catalog.cpu_named(f"{name} [{architecture}]") or replace(_UNKNOWN, name=name)


def _architecture(fields: dict[str, str], flags: set[str], is_client: bool) -> str | None:
    if fields.get("vendor_id") == "AuthenticAMD":
        families = {"23": "zen2", "25": "zen4" if "avx512f" in flags else "zen3", "26": "zen5"}
        family = families.get(fields.get("cpu family", ""))
        return f"{family}-client" if is_client else family
    intel = _INTEL_CLIENT_FLAGS if is_client else _INTEL_FLAGS
    by_flag = next((architecture for flag, architecture in intel.items() if flag in flags), None)
    return by_flag or _ARM_PARTS.get(fields.get("CPU part", ""))


def _usable_flops(cpu: Cpu, flags: set[str]) -> dict[str, float]:
    """An x86 CPU's rates without the extensions that a hypervisor hides."""
    widest = 64 if "avx512f" in flags else 32 if "avx2" in flags else 8
    fp32 = min(cpu.flops_per_cycle["fp32"], widest)
    if "amx_bf16" in flags:
        return cpu.flops_per_cycle | {"fp32": fp32}
    return {"fp32": fp32, "bf16": 2 * fp32} if "avx512_bf16" in flags else {"fp32": fp32}
