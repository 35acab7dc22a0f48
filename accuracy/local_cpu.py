"""Score the CPU model on this machine: the ten held-out jobs, really run and dry-run. Use an idle machine.

python accuracy/local_cpu.py            prints the scores
python accuracy/local_cpu.py --record   times the fitted jobs and the probes anew, for cpu_fit.py
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from captures import captured
from cpu_jobs import FITTED, HELD_OUT, words
from cpu_readings import TimedJob, write_probes, write_timings
from cpu_stopwatch import time_job
from msgspec.structs import replace

from dryfit.calibrate.calibrating import calibration_from, probe_readings, threads_of
from dryfit.calibrate.readings import ProbeReading
from dryfit.hardware.calibration import Calibration
from dryfit.hardware.local import local_machine
from dryfit.hardware.specs import Machine
from dryfit.predict.estimate import estimate

# A virtual machine's neighbours slow it for seconds on end, and never speed it. So each job is run in this many
# processes, spread over the scoring, and the one with the quickest median step counts.
_PROCESSES = 5


class LocalCase(NamedTuple):
    name: str
    measured_seconds: float
    predicted_seconds: float
    calibrated_seconds: float


def local_cases(names: Sequence[str] = tuple(HELD_OUT)) -> list[LocalCase]:
    """A calibration is taken for the purpose. The user's own is neither read nor replaced."""
    machine = _machine()
    calibration = calibration_from(list(probe_readings(machine, lambda _: None)), machine).calibration
    runs = list(_real_runs(list(names) * _PROCESSES, threads_of(machine), each_op=False))
    medians = (min(run.step_seconds for run in runs if run.name == name) for name in names)
    return [case_of(name, seconds, machine, calibration) for name, seconds in zip(names, medians, strict=True)]


def case_of(name: str, measured_seconds: float, machine: Machine, calibration: Calibration) -> LocalCase:
    workload, capture = captured("cpu_loop", words(name)[1:], None)
    first, later = (estimate(workload, capture, each) for each in (machine, replace(machine, calibration=calibration)))
    return LocalCase(name, measured_seconds, first.step_seconds, later.step_seconds)


def record() -> None:
    machine = _machine()
    write_probes(each for each in probe_readings(machine, lambda _: None) if isinstance(each, ProbeReading))
    write_timings(run for threads in (2, 1) for run in _real_runs(list(FITTED), threads, each_op=True))


def _machine() -> Machine:
    return replace(local_machine(), gpu=None, gpus=0, calibration=None)


def _real_runs(names: Sequence[str], threads: int, *, each_op: bool) -> Iterator[TimedJob]:
    """Each in a fresh process, with a heap of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", "timm", "transformers.modeling_utils"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in names:
            yield pool.submit(time_job, name, threads, each_op).result()


def _print_scores(cases: Sequence[LocalCase]) -> None:
    print(f"{'Job':16} {'Measured ms':>12} {'Predicted':>10} {'Calibrated':>11}")
    for name, *seconds in cases:
        print("{:16} {:12.1f} {:10.1f} {:11.1f}".format(name, *(1e3 * each for each in seconds)))
    first = statistics.mean(abs(case.predicted_seconds / case.measured_seconds - 1) for case in cases)
    later = statistics.mean(abs(case.calibrated_seconds / case.measured_seconds - 1) for case in cases)
    print(f"{'Mean error':29} {first:10.1%} {later:11.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", action="store_true")
    if parser.parse_args().record:
        record()
    else:
        _print_scores(local_cases())
