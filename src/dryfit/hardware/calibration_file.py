"""Where calibrations are kept: one file for each machine, and each allowance of its cores, that shares a home."""

import os
import sys
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from dryfit.hardware.calibration import Calibration
from dryfit.hardware.specs import Machine

_MOST_BYTES = 1 << 16


class Hardware(Struct, frozen=True, kw_only=True):
    """All that a calibration depends on. A host's name is left out, since containers get a new one each time."""

    cpu: str
    flops_per_cycle: tuple[tuple[str, float], ...]
    vcpus: int
    cores: float
    ram_gib: int
    gpu: str | None

    @classmethod
    def of(cls, machine: Machine) -> "Hardware":
        return cls(
            cpu=machine.cpu.name,
            flops_per_cycle=tuple(sorted((name, float(rate)) for name, rate in machine.cpu.flops_per_cycle.items())),
            vcpus=machine.vcpus,
            cores=float(machine.cores),
            ram_gib=round(machine.ram_bytes / 2**30),
            gpu=machine.gpu.id if machine.gpu else None,
        )


class CalibrationFile(Struct, frozen=True, kw_only=True):
    format: Literal["dryfit-calibration"]
    version: Literal[1]
    hardware: Hardware
    measured_on: str
    """An ISO date."""
    dryfit_version: str
    """The factors correct this release's predictions, and no other's."""
    torch_version: str
    calibration: Calibration
    unmeasured: tuple[str, ...] = ()
    """What is still predicted, each with the reason."""


class Stored(NamedTuple):
    """What the folder has for a machine."""

    file: CalibrationFile | None = None
    problem: str | None = None
    """Why a calibration that is there is not used."""


def folder() -> Path:
    if chosen := os.environ.get("DRYFIT_CACHE"):
        return Path(chosen).expanduser()
    usual = Path("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    # Unlike pathlib's, this expansion does not fail for a user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "dryfit")  # noqa: PTH111


def path_for(machine: Machine) -> Path:
    return folder() / f"calibration-{zlib.crc32(msgspec.json.encode(Hardware.of(machine))):08x}.json"


def stored_for(machine: Machine) -> Stored:
    path = path_for(machine)
    try:
        if not path.is_file():
            others = any(folder().glob("calibration-*.json"))
            return Stored(problem="it was measured on other hardware, or with other cores" if others else None)
        with path.open("rb") as stream:
            file = msgspec.json.decode(stream.read(_MOST_BYTES).decode("utf-8-sig"), type=CalibrationFile)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        return Stored(problem=f"{path} cannot be read ({error})")
    if file.hardware != Hardware.of(machine):
        return Stored(problem=f"{path} was measured on other hardware")
    if file.dryfit_version != dryfit_version():
        return Stored(problem=f"it was measured for dryfit {file.dryfit_version}")
    return Stored(file)


def dryfit_version() -> str:
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name="dryfit")), "unknown")
