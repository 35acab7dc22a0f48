"""The measuring process: it takes a task as JSON, and writes a line of JSON for each reading."""

import os
import sys
from collections.abc import Iterator

import msgspec
import torch
from msgspec.structs import replace

from dryfit.calibrate.kernels.bench import time_family
from dryfit.calibrate.probe import probe
from dryfit.calibrate.probing import time_probes
from dryfit.calibrate.readings import Gap, Reading
from dryfit.calibrate.real_run import run_job
from dryfit.calibrate.tasks import Probe, RunJob, Task, TimeKernels, TimeProbes
from dryfit.script.command import Script


def perform(task: Task) -> Iterator[Reading]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    match task:
        case Probe():
            yield probe(device)
        case RunJob(words, timed_seconds):
            yield run_job(Script.parse(words), device, timed_seconds)
        case TimeKernels(family, shrunk, timed_seconds):
            yield from time_family(family, device, shrunk, timed_seconds)
        case TimeProbes(with_gpu=True) if device.type == "cpu":
            yield Gap("gpu", "skipped", f"torch {torch.__version__} sees no GPU")
            yield from time_probes(replace(task, with_gpu=False), device)
        case TimeProbes():
            yield from time_probes(task, device)


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as readings:
        os.dup2(2, 1)  # what scripts and libraries print must not mix with the readings
        for reading in perform(msgspec.json.decode(sys.argv[1], type=Task)):
            readings.write(msgspec.json.encode(reading) + b"\n")
            readings.flush()
            sys.stdin.readline()  # until the parent has handled it


if __name__ == "__main__":
    main()
