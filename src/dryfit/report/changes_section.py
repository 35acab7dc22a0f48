"""What would help: each edit with its gain, and what they come to together."""

from collections.abc import Iterator

from dryfit.planner import phrases
from dryfit.records.plan import Advice, Change, Option, Plan
from dryfit.report.options_table import short_name
from dryfit.report.page import Paragraph, first
from dryfit.units import format_bytes, format_ratio, format_seconds

_MOST_SPELT_OUT = 2
_MOST_SUMMED_UP = 3
_NOTABLE_SHARE = 0.03


def changes_section(plan: Plan, *, everything: bool) -> Iterator[Paragraph]:
    """Spelt out for the pick and for a machine that the job fits only with changes. Others get a line."""
    useful = [each for each in plan.advice if each.best or (everything and each.alone)]
    useful.sort(key=lambda each: (not _is_picked(plan, each), bool(plan.option(each.as_written).fits)))
    rescues = [each for each in useful[1:_MOST_SPELT_OUT] if not plan.option(each.as_written).fits]
    spelt_out = useful if everything else useful[:1] + rescues
    elsewhere = [plan.option(each.best) for each in useful if each.best and each not in spelt_out]
    if plan.offer and plan.verdict and plan.offer not in (each.best for each in plan.advice):
        elsewhere.append(plan.option(plan.offer))
    for advice in spelt_out:
        machine = short_name(plan.option(advice.as_written).machine)
        bullets = list(_bullets(plan, advice, brief=advice is not useful[0] and not everything, everything=everything))
        yield Paragraph(f"Changes worth making on {machine} (predicted, each alone):", bullets)
    if elsewhere:
        lines = [_summed_up(plan, each) for each in elsewhere]
        yield Paragraph("On other machines:", first(lines, None if everything else _MOST_SUMMED_UP))


def _is_picked(plan: Plan, advice: Advice) -> bool:
    leader = plan.pick or (plan.option(plan.offer) if plan.offer else None)
    return leader is not None and advice.as_written == (leader.as_written or leader.id)


def _bullets(plan: Plan, advice: Advice, *, brief: bool, everything: bool) -> Iterator[str]:
    sets = [plan.option(id_) for id_ in dict.fromkeys((advice.same_numerics, advice.best)) if id_]
    sets = sets[:1] if brief else sets
    alone = {option.changes[0].kind: option for option in map(plan.option, advice.alone)}
    changes = list(dict.fromkeys(change for option in sets for change in option.changes))
    for change in changes:
        yield _change(plan, change, alone.pop(change.kind, None))
    for option in sets:
        is_told = option is plan.pick or (len(option.changes) == 1 and option.id in plan.shortlist)
        if not is_told:
            which = "Together" if list(option.changes) == changes else f"With {phrases.listed(option.changes)}"
            yield f"{which}: {_outcome(plan, option)}."
    if everything:
        yield from (f"Not needed. {_change(plan, each.changes[0], each)}" for each in alone.values())


def _change(plan: Plan, change: Change, alone: Option | None) -> str:
    gains = list(_gains(alone, plan.option(alone.as_written))) if alone and alone.as_written else []
    starved = alone and alone.as_written and change.kind == "loader-workers" and plan.option(alone.as_written).starved
    why = f" As written, {starved}." if starved else ""
    return f"{', '.join(gains) or 'Little gain alone'} ({_numerics(change.changes_numerics)}): {change.edit}.{why}"


def _gains(option: Option, as_written: Option) -> Iterator[str]:
    speedup, saved_bytes = option.speedup or 1, option.saved_bytes or 0
    if abs(speedup - 1) >= _NOTABLE_SHARE:
        yield _pace(speedup)
    if abs(saved_bytes) >= _NOTABLE_SHARE * (as_written.needed_bytes or 0):
        yield f"{format_bytes(abs(saved_bytes))} {'less' if saved_bytes > 0 else 'more'}"
    if option.changes[0].kind == "compile":
        compiling = format_seconds((option.start_seconds or 0) - (as_written.start_seconds or 0))
        yield f"{'with' if option.total_seconds else 'after'} {compiling} to compile"


def _pace(speedup: float) -> str:
    if speedup >= 1.5:
        return f"{format_ratio(speedup)} as fast"
    if speedup <= 1 / 1.5:
        return f"{format_ratio(1 / speedup)} as slow"
    return f"{speedup - 1:.0%} faster" if speedup >= 1 else f"{1 / speedup - 1:.0%} slower"


def _summed_up(plan: Plan, option: Option) -> str:
    changes = f"{phrases.listed(option.changes)} ({_numerics(option.changes_numerics)})"
    return f"{short_name(option.machine)} with {changes}: {_outcome(plan, option)}."


def _outcome(plan: Plan, option: Option) -> str:
    as_written = plan.option(option.as_written or option.id)
    gain = _pace(option.speedup or 1) if as_written.fits else "and it fits"
    return f"{phrases.figures(option, plan.job.unit)}, {gain}"


def _numerics(are_changed: bool) -> str:
    return "changes numerics" if are_changed else "same numerics"
