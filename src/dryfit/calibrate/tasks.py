"""Measure in a fresh process, so that a crash, a hang or a warm allocator affects nothing else."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from dryfit.calibrate.readings import Gap, Reading

_KEPT_ERROR_BYTES = 3000


class Probe(Struct, frozen=True, tag=True):
    """Yields the ``Setup``."""


class RunJob(Struct, frozen=True, tag=True):
    """Yields a ``JobReading`` of a script that calls its model once in each step."""

    words: tuple[str, ...]
    timed_seconds: float


class TimeKernels(Struct, frozen=True, tag=True):
    """Yields a ``KernelReading`` or a ``Gap`` for each case of a family."""

    family: str
    shrunk: bool
    timed_seconds: float
    """For each case."""


class TimeProbes(Struct, frozen=True, tag=True):
    """Yields a ``ProbeReading`` or a ``Gap`` for each of the calibration's probes in each round."""

    threads: int
    with_gpu: bool
    rounds: int
    timed_seconds: float
    """For each probe."""


Task = Probe | RunJob | TimeKernels | TimeProbes


def measure(name: str, task: Task, timeout_seconds: float) -> Iterator[Reading]:
    """Readings as they come, and last a ``Gap`` of this name if the task did not finish.

    The worker rests while the caller handles a reading, so that the two never compete for a core.
    """
    # Files in the working directory must not stand in for torch's modules. A script does need its own folder.
    safe_path = [] if isinstance(task, RunJob) else ["-P"]
    command = [sys.executable, *safe_path, "-m", "dryfit.calibrate.worker", msgspec.json.encode(task).decode()]
    deadline = time.monotonic() + timeout_seconds
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=_environment()
        ) as worker,
    ):
        yield from _readings(worker, timeout_seconds)
        if worker.returncode and time.monotonic() >= deadline:
            yield Gap(name, "skipped", f"stopped unfinished when its {timeout_seconds:.0f} s ran out")
        elif worker.returncode:
            errors.seek(max(errors.seek(0, os.SEEK_END) - _KEPT_ERROR_BYTES, 0))
            said = errors.read().decode(errors="replace").strip()
            yield Gap(name, "failed", f"exit code {worker.returncode}\n{said}".strip())


def _readings(worker: subprocess.Popen[bytes], timeout_seconds: float) -> Iterator[Reading]:
    assert worker.stdin and worker.stdout
    alarm = threading.Timer(min(timeout_seconds, threading.TIMEOUT_MAX), worker.kill)
    alarm.start()
    try:
        for line in worker.stdout:
            if line.endswith(b"\n"):  # a killed worker may leave half a line
                yield msgspec.json.decode(line, type=Reading)
                with suppress(BrokenPipeError):
                    os.write(worker.stdin.fileno(), b"\n")
        worker.wait()
    finally:
        alarm.cancel()
        worker.kill()


def _environment() -> dict[str, str]:
    """The worker imports this very dryfit, which may not be installed."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
