"""Filling in an Option: its machine, its figures, and what its changes gain."""

from msgspec.structs import replace

from dryfit.hardware.specs import Machine
from dryfit.planner import feeding, fit, length
from dryfit.planner.request import Request
from dryfit.pricing.rent import rent_usd, usd_per_hour
from dryfit.records.estimate import Estimate
from dryfit.records.plan import Hardware, Option
from dryfit.records.workload import Capture, Workload


def blank(machine: Machine, id_: str) -> Option:
    return Option(id=id_, machine=machine.id, tier="single-gpu" if machine.gpu else "cpu", hardware=_hardware(machine))


def against(as_written: Option, option: Option) -> Option:
    return replace(
        option,
        as_written=as_written.id,
        speedup=(as_written.unit_seconds or 0) / (option.unit_seconds or 1),
        saved_seconds=(as_written.unit_seconds or 0) - (option.unit_seconds or 0),
        saved_usd=None if option.unit_usd is None else (as_written.unit_usd or 0) - option.unit_usd,
        saved_bytes=(as_written.needed_bytes or 0) - (option.needed_bytes or 0),
    )


def with_figures(
    blank: Option,
    predicted: Estimate,
    machine: Machine,
    capture: Capture,
    workload: Workload,
    request: Request,
) -> Option:
    phase = capture.phases[0]
    unit = length.ranking_unit(workload, request)
    seconds = length.unit_seconds(predicted, phase.length, request, unit)
    shortfall = fit.shortfall(predicted, machine)
    longest = phase.longest_batch
    option = replace(
        blank,
        fits=shortfall is None,
        why_not=shortfall,
        fits_up_to_length=longest.length if longest and longest.basis == "seen" and not shortfall else None,
        step_seconds=predicted.step_seconds,
        step_seconds_range=predicted.step_seconds_range,
        unit_seconds=seconds,
        unit_usd=rent_usd(machine, seconds),
        peak_allocated_bytes=predicted.peak_allocated_bytes,
        peak_reserved_bytes=predicted.peak_reserved_bytes,
        needed_bytes=predicted.needed_bytes,
        host_bytes=predicted.host_bytes,
        peak_parts=predicted.peak_parts,
        start_seconds=predicted.once_seconds,
        basis=predicted.basis,
        bottleneck=predicted.bottleneck,
        feeding=predicted.feeding,
        starved=feeding.starvation(predicted.feeding, machine),
        notes=predicted.notes,
    )
    if unit != "job":
        return option
    return replace(option, total_seconds=seconds, usd=option.unit_usd, spot_usd=rent_usd(machine, seconds, spot=True))


def _hardware(machine: Machine) -> Hardware:
    return Hardware(
        gpu=machine.gpu.id if machine.gpu else None,
        gpus=machine.gpus * machine.nodes,
        gpu_bytes=machine.gpu.memory_bytes if machine.gpu else None,
        cpu=machine.cpu.name,
        vcpus=machine.vcpus,
        cores=machine.cores,
        ram_bytes=machine.ram_bytes,
        is_local=machine.is_local,
        usd_per_hour=usd_per_hour(machine),
        priced_on=(machine.price.dated or None) if machine.price else None,
        assumed=machine.assumed,
    )
