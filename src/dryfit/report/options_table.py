"""The table of a plan's options."""

import re
from collections.abc import Sequence

from dryfit.planner.phrases import listed
from dryfit.records.plan import Option, Plan
from dryfit.report.page import Table
from dryfit.units import counted, format_gib, format_seconds, format_usd, format_usd_per_million

_COSTS = {"job": "Cost", "epoch": "$/epoch", "step": "$/M steps"}
_LIMITS = {"memory-bandwidth": "mem-bw"}
_UNKNOWN = "-"


def options_table(plan: Plan, options: Sequence[Option], *, everything: bool) -> Table:
    unit = plan.job.unit
    times = {"job": ["Total"], "epoch": ["Epoch"], "step": []}[unit]
    header = ["  Machine", "Device", "GiB", "Step", *times, _COSTS[unit], "Limit"]
    pick = plan.pick
    return Table(
        header,
        [_row(option, plan, is_pick=option is pick) for option in options],
        text_columns=frozenset({0, 1, len(header) - 1}),
        strong_row=options.index(pick) if pick in options and pick else None,
        caption=_caption(plan, options, everything=everything),
        asides={row: f"with {listed(each.changes)}" for row, each in enumerate(options) if everything and each.changes},
    )


def short_name(machine_id: str) -> str:
    """Without what ``--on`` can do without, or the file that the user has just named."""
    return re.sub(r"^.*\.toml:|(?<=azure:)Standard_", "", machine_id, flags=re.IGNORECASE)


def row_name(option: Option) -> str:
    mark = "~" if option.changes_numerics else "+" * bool(option.changes)
    return short_name(option.as_written or option.id) + mark


def _row(option: Option, plan: Plan, *, is_pick: bool) -> list[str]:
    unit = plan.job.unit
    needed = _UNKNOWN if option.needed_bytes is None else format_gib(option.needed_bytes)
    times = [option.step_seconds, *([] if unit == "step" else [option.unit_seconds])]
    return [
        f"{'*' if is_pick else ' '} {row_name(option)}",
        _device(option),
        f"{needed}/{format_gib(option.hardware.memory_bytes)}",
        *(_UNKNOWN if seconds is None else format_seconds(seconds) for seconds in times),
        _cost(option, plan),
        _limit(option),
    ]


def _device(option: Option) -> str:
    hardware = option.hardware
    if hardware.gpu is None:
        return counted(hardware.vcpus, "vCPU")
    model = re.sub(r"-sxm|-pcie(?=-)|gb$|^rtx-", "", hardware.gpu).upper()
    return f"{hardware.gpus}x{model}" if hardware.gpus > 1 else model


def _cost(option: Option, plan: Plan) -> str:
    if option.unit_usd is None:
        return _UNKNOWN
    return format_usd_per_million(option.unit_usd) if plan.job.unit == "step" else format_usd(option.unit_usd)


def _limit(option: Option) -> str:
    if option.bottleneck is None:
        return "unknown"
    return _LIMITS.get(option.bottleneck, option.bottleneck) if option.fits else "NO FIT"


def _caption(plan: Plan, options: Sequence[Option], *, everything: bool) -> str:
    margins = f"{plan.limits.gpu_margin:.0%} of a GPU and {plan.limits.ram_margin:.0%} of RAM"
    dates = sorted({option.hardware.priced_on[:7] for option in options if option.hardware.priced_on})
    crowded = [_device(option) for option in options if option.hardware.gpus > 1]
    edits = list({listed(option.changes) for option in options if option.changes and not option.changes_numerics})
    sentences = (
        (plan.verdict, "* The pick."),
        (edits, f"+ With {edits[0] if len(edits) == 1 else 'changes that keep the numerics'}."),
        (any(option.changes_numerics for option in options), "~ With changes to the numerics."),
        (True, f"All figures are predicted. GiB is needed/available; to fit, {margins} must stay free."),
        (crowded, f"On {''.join(crowded[:1])}, the job would use one GPU and pay for all."),
        (not everything, "--all shows every option."),
        (dates, f"On-demand prices of {' to '.join(dict.fromkeys(dates[:1] + dates[-1:]))}."),
    )
    return " ".join(sentence for applies, sentence in sentences if applies)
