"""Time the calibration's probes a few times over, and note what else was using the cores meanwhile."""

import time
from collections.abc import Iterator
from typing import Literal

import psutil
import torch

from dryfit.calibrate.kernels import probes
from dryfit.calibrate.kernels.bench import time_case
from dryfit.calibrate.kernels.case import Case, Target
from dryfit.calibrate.readings import Gap, ProbeReading
from dryfit.calibrate.tasks import TimeProbes

# A GPU's clocks take about a second of full load to settle under its power limit.
_GPU_PATIENCE = 4


def time_probes(task: TimeProbes, device: torch.device) -> Iterator[ProbeReading | Gap]:
    """The GPU's probes run on ``device``, at small sizes if that is a CPU."""
    torch.set_num_threads(task.threads)
    torch.manual_seed(0)
    for _ in range(task.rounds):
        for case in probes.of_cpu(task.threads):
            yield _time("cpu", case, torch.device("cpu"), task.timed_seconds)
        for case in probes.of_gpu(Target(device, shrunk=device.type == "cpu")) if task.with_gpu else ():
            yield _time("gpu", case, device, _GPU_PATIENCE * task.timed_seconds)


def _time(part: Literal["cpu", "gpu"], case: Case, device: torch.device, seconds: float) -> ProbeReading | Gap:
    started, others_started = time.monotonic(), _others_cpu_seconds()
    reading = time_case(part, case, device, seconds)
    if isinstance(reading, Gap):
        return reading
    others_vcpus = max(_others_cpu_seconds() - others_started, 0) / (time.monotonic() - started)
    return ProbeReading(part, reading, others_vcpus, str(torch.__version__))


def _others_cpu_seconds() -> float:
    """What the vCPUs that this process may use have given to other programs, and to other virtual machines."""
    process, vcpus = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(vcpus))
    used = [each for number, each in enumerate(vcpus) if number in allowed] or vcpus
    return sum(each.user + each.system + getattr(each, "steal", 0) + each.nice for each in used) - time.process_time()
