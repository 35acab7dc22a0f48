"""How the verdict speaks of options."""

from collections.abc import Sequence

from dryfit.planner.ranking import seconds
from dryfit.records.plan import Change, Limits, Option, Unit
from dryfit.units import (
    counted,
    format_limit,
    format_ratio,
    format_seconds,
    format_usd,
    format_usd_per_million,
)

_CHANGES = {
    "loader-workers": "more loader workers",
    "mixed-precision": "mixed precision",
    "tf32": "TF32",
    "channels-last": "channels_last",
    "fused-optimizer": "a fused optimizer",
    "remove-sync": "fewer syncs",
    "micro-batch": "micro-batches",
    "compile": "torch.compile",
    "expandable-segments": "expandable segments",
}


def name(option: Option) -> str:
    machine = "this machine" if option.hardware.is_local else option.machine
    changes = listed(option.changes) if len(option.changes) == 1 else counted(len(option.changes), "change")
    return f"{machine} with {changes}" if option.changes else machine


def listed(changes: Sequence[Change]) -> str:
    """``recomputation, torch.compile and more loader workers``."""
    *others, last = dict.fromkeys(_CHANGES.get(change.kind, change.kind) for change in changes)
    return f"{', '.join(others)} and {last}" if others else last


def figures(option: Option, unit: Unit) -> str:
    """``2.1 h for $3.40``, with the unit where that is not the whole job."""
    time = format_seconds(seconds(option)) + {"job": "", "epoch": " an epoch", "step": " a step"}[unit]
    if option.unit_usd is None:
        return time
    return f"{time}{' for' if unit == 'job' else ' at'} {cost(option, unit)}"


def cost(option: Option, unit: Unit) -> str:
    if option.unit_usd is None:
        return "no rent"
    if unit == "step":
        return f"{format_usd_per_million(option.unit_usd)} per million steps"
    return format_usd(option.unit_usd) + (" each" if unit == "epoch" else "")


def headline(pick: Option, unit: Unit) -> str:
    hardware = pick.hardware
    if hardware.is_local:
        place = f"Stay on this machine's {hardware.gpu.upper() if hardware.gpu else 'CPU'}"
    elif hardware.gpu:
        named = f", {pick.machine}" if pick.machine != hardware.gpu else ""
        place = f"Run it on one {hardware.gpu.upper()}{named}"
    else:
        place = f"Run it on a CPU, {pick.machine} ({counted(hardware.vcpus, 'vCPU')})"
    edits = f", with {listed(pick.changes)}" if pick.changes else ""
    return f"{place}{edits}: about {figures(pick, unit)}."


def speed_against(gpu: Option, cpu: Option) -> str:
    ratio = seconds(cpu) / seconds(gpu)
    pace = f"{format_ratio(ratio)} as fast as"
    return f"The best GPU is {pace} {counted(cpu.hardware.cores, 'CPU core')} ({cpu.machine})"


def deadline(limits: Limits) -> str:
    kind = "default deadline" if limits.deadline_is_default else "deadline"
    return f"the {kind} of {format_limit(limits.deadline_seconds or 0)}"
