"""Calibrate this machine: time the probes in a child process, judge the readings, and store the factors."""

import datetime
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec

import msgspec

from dryfit.calibrate.factors import cpu_factors, gpu_factors
from dryfit.calibrate.readings import Gap, KernelReading, ProbeReading
from dryfit.calibrate.tasks import TimeProbes, measure
from dryfit.errors import DryfitError
from dryfit.hardware.calibration import Calibration, CpuCalibration, GpuCalibration
from dryfit.hardware.calibration_file import CalibrationFile, Hardware, dryfit_version, path_for
from dryfit.hardware.local import allowed_cores, gpu_busy_percent
from dryfit.hardware.specs import Machine
from dryfit.records.destinations import check_destination, write_atomically

# With nvidia-smi and the arithmetic, this keeps the whole within a minute.
BUDGET_SECONDS = 45
_ROUNDS, _PROBE_SECONDS = 3, 0.25
# A desktop's background takes about this share of the cores, or of the GPU's time.
_TOLERATED_SHARE = 0.1
_NOTHING_STORED = "Nothing was stored. Calibrate when the machine is idle."


def calibrate(machine: Machine, on_progress: Callable[[str], None]) -> None:
    if find_spec("torch") is None:
        raise DryfitError("Calibrating times torch's kernels, and torch is not installed: pip install 'dryfit[torch]'")
    path = path_for(machine)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DryfitError(f"Cannot make {path.parent}: {error.strerror}. DRYFIT_CACHE names another folder.") from None
    check_destination(path)
    if machine.gpu and (percent := gpu_busy_percent()) > 100 * _TOLERATED_SHARE:
        raise DryfitError(f"Other programs keep the GPU {percent}% busy. {_NOTHING_STORED}")
    file = calibration_from(list(probe_readings(machine, on_progress)), machine)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(file)) + b"\n")


def probe_readings(machine: Machine, on_progress: Callable[[str], None]) -> Iterator[ProbeReading | Gap]:
    on_progress("Starting torch")
    task = TimeProbes(threads_of(machine), machine.gpu is not None, _ROUNDS, _PROBE_SECONDS)
    for reading in measure("calibration", task, BUDGET_SECONDS):
        if isinstance(reading, ProbeReading):
            on_progress(f"Timing the {reading.part.upper()}: {reading.kernel.name.replace('_', ' ')}")
        if isinstance(reading, ProbeReading | Gap):
            yield reading


def calibration_from(readings: Sequence[ProbeReading | Gap], machine: Machine) -> CalibrationFile:
    probes = [each for each in readings if isinstance(each, ProbeReading)]
    reasons = "; ".join(dict.fromkeys(_last_line(each.reason) for each in readings if isinstance(each, Gap)))
    cpu, gpu = (_typical([each for each in probes if each.part == part], machine) for part in ("cpu", "gpu"))
    if not cpu:
        raise DryfitError(f"Nothing could be measured: {reasons}")
    wanted = {name for name in CpuCalibration.__struct_fields__ if name != "fork" or threads_of(machine) > 1}
    missing = [f"the CPU's {name} rate" for name in sorted(wanted - {each.name for each in cpu})]
    has_gpu = len(gpu) == len(GpuCalibration.__struct_fields__)
    if machine.gpu and not has_gpu:
        missing.append("the GPU")
    return CalibrationFile(
        format="dryfit-calibration",
        version=1,
        hardware=Hardware.of(machine),
        measured_on=datetime.date.today().isoformat(),
        dryfit_version=dryfit_version(),
        torch_version=probes[0].torch_version,
        calibration=Calibration(cpu=cpu_factors(cpu, machine), gpu=gpu_factors(gpu, machine) if has_gpu else None),
        unmeasured=tuple(f"{what}: {reasons}" for what in missing),
    )


def _typical(probes: Iterable[ProbeReading], machine: Machine) -> list[KernelReading]:
    """Each probe's middle round, of those that had their cores to themselves."""
    rounds = defaultdict(list)
    for probe in probes:
        rounds[probe.kernel.name].append(probe)
    chosen = []
    for timed in rounds.values():
        quiet = [each.kernel for each in timed if each.others_vcpus <= _tolerated_vcpus(each, machine)]
        if not quiet:
            others = statistics.median(each.others_vcpus for each in timed)
            raise DryfitError(f"Other programs were using {others:.1f} of this machine's vCPUs. {_NOTHING_STORED}")
        chosen.append(sorted(quiet, key=lambda kernel: kernel.wall.median_seconds)[(len(quiet) - 1) // 2])
    return chosen


def _tolerated_vcpus(probe: ProbeReading, machine: Machine) -> float:
    """The cores that a probe does not need, or that a quota does not let it fill, are there for others."""
    threads = 1 if probe.part == "gpu" or probe.kernel.name == "host" else threads_of(machine)
    return max(allowed_cores() - threads, 0) + _TOLERATED_SHARE * (threads + 1)


def threads_of(machine: Machine) -> int:
    """As many as a plan assumes."""
    return max(int(machine.cores), 1)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
