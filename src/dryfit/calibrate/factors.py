"""Turn the probes' times into the factors with which the cost model predicts those times."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dryfit.calibrate.expectation import expect
from dryfit.calibrate.readings import KernelReading
from dryfit.hardware.calibration import LEAST_FACTOR, MOST_FACTOR, Calibration, CpuCalibration, GpuCalibration
from dryfit.hardware.specs import Machine
from dryfit.predict.cpu_constants import cpu_constants

# No probe depends on one factor alone, so each is corrected again once the others are known. More rounds would let
# a factor that its probe hardly feels run away.
_ROUNDS = 3


def cpu_factors(readings: Sequence[KernelReading], machine: Machine) -> CpuCalibration:
    def speedup(reading: KernelReading, factors: dict[str, float]) -> float:
        trial = replace(machine, gpu=None, gpus=0, calibration=Calibration(cpu=CpuCalibration(**factors)))
        usual = cpu_constants().probe_speedups[reading.name]
        return expect(reading.calls, trial).wall_seconds / usual / reading.wall.median_seconds

    return CpuCalibration(**_solve(readings, speedup))


def gpu_factors(readings: Sequence[KernelReading], machine: Machine) -> GpuCalibration:
    def speedup(reading: KernelReading, factors: dict[str, float]) -> float:
        trial = replace(machine, calibration=Calibration(gpu=GpuCalibration(**factors)))
        return expect(reading.calls, trial).device_seconds / gpu_seconds(reading)

    return GpuCalibration(**_solve(readings, speedup))


def gpu_seconds(reading: KernelReading) -> float:
    """Back to back, as in a job, where the GPU is the slower. Where the host is, queued behind a stall."""
    if reading.host_seconds and reading.device_seconds and 2 * reading.host_seconds > reading.device_seconds:
        return reading.device_seconds
    return reading.wall.median_seconds


def _solve(
    readings: Sequence[KernelReading], speedup: Callable[[KernelReading, dict[str, float]], float]
) -> dict[str, float]:
    factors = {reading.name: 1.0 for reading in readings}
    for _ in range(_ROUNDS):
        for reading in readings:
            factor = factors[reading.name] * speedup(reading, factors)
            factors[reading.name] = min(max(float(f"{factor:.3g}"), LEAST_FACTOR), MOST_FACTOR)
    return factors
