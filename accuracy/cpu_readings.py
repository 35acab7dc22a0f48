"""Our own timings of real jobs on a CPU, and the file that keeps them."""

import gzip
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from dryfit.calibrate.readings import ProbeReading
from dryfit.records.graph import Call

TIMINGS = Path(__file__).with_name("cpu_timings.jsonl.gz")
PROBES = Path(__file__).with_name("cpu_probes.jsonl.gz")


class TimedCall(Struct, frozen=True, array_like=True):
    """The figures are for one execution, in its place within the step."""

    call: Call
    count: int
    seconds: float
    page_faults: float


class TimedJob(Struct, frozen=True, kw_only=True):
    name: str
    cpu_name: str
    threads: int
    versions: dict[str, str]
    step_seconds: float
    """The median step, with nothing listening."""
    page_faults: float
    calls: tuple[TimedCall, ...] = ()


def read_timings() -> list[TimedJob]:
    return msgspec.json.Decoder(TimedJob).decode_lines(gzip.decompress(TIMINGS.read_bytes()))


def read_probes() -> list[ProbeReading]:
    """They were timed on the machine of the jobs, with all its cores."""
    return msgspec.json.Decoder(ProbeReading).decode_lines(gzip.decompress(PROBES.read_bytes()))


def write_timings(jobs: Iterable[TimedJob]) -> None:
    _write(TIMINGS, jobs)


def write_probes(probes: Iterable[ProbeReading]) -> None:
    _write(PROBES, probes)


def _write(path: Path, records: Iterable[Struct]) -> None:
    path.write_bytes(gzip.compress(msgspec.json.Encoder().encode_lines(records), mtime=0))
