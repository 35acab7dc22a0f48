"""The verdict: start small, scale only for a reason, and give the reason with its numbers."""

import math
from collections.abc import Iterator, Sequence

from dryfit.planner import no_verdict, phrases, ranking
from dryfit.planner.decision import Decision
from dryfit.planner.ranking import seconds, usd
from dryfit.planner.standards import ASSUMED, Standard
from dryfit.records.plan import Limits, Option, Unit
from dryfit.units import MINUTE, format_limit, format_ratio

STAY_SECONDS = 15 * MINUTE
CPU_UNDER_SPEEDUP = 2
GPU_OVER_SPEEDUP = 5
REFERENCE_CORES = 96


def decide(
    options: Sequence[Option], unit: Unit, limits: Limits, *, named: bool, standard: Standard = ASSUMED
) -> Decision:
    options = [each for each in options if standard.allows(each.changes)]
    fitting = [each for each in options if each.fits]
    affordable = [each for each in fitting if _is_affordable(each, limits)]
    in_time = [each for each in affordable if _is_in_time(each, limits)]
    too_big = no_verdict.too_big_for_gpus(options, named=named)
    if not fitting:
        return no_verdict.nothing_fits(options, too_big)
    if too_big and not named and not _cpu_will_do(options, fitting, unit, limits):
        return no_verdict.needs_several_gpus(too_big, fitting, unit)
    if not affordable:
        return no_verdict.nothing_affordable(fitting, limits)
    pick, reasons = _pick(affordable, in_time, unit, limits)
    if simpler := _simpler(pick, in_time or affordable, standard):
        reasons.append(f"Too little would be gained by {phrases.name(pick)}: {phrases.figures(pick, unit)}.")
        pick = simpler
    if too_big:
        reasons.insert(0, f"It {too_big}.")
    elif in_time and not is_quick_here(pick):
        reasons[:0] = _side_ruled_out(fitting, in_time, unit, limits)
    as_written = [each for each in options if not each.changes]
    unchanged = decide(as_written, unit, limits, named=named).pick if pick.changes else None
    rivals = _rivals(pick, fitting)
    reasons += _against_no_changes(pick, unchanged, as_written, unit, limits)
    reasons += (f"{title}: {_described(rival, unit, limits)}." for title, rival in rivals.items())
    mentioned = (*filter(None, [unchanged]), *rivals.values())
    return Decision(pick, phrases.headline(pick, unit), tuple(reasons), mentioned)


def reference_cpu(on_cpus: Sequence[Option]) -> Option:
    """The CPU that a GPU must beat: a 96-core instance, or the fastest if there is none."""
    return ranking.fastest([each for each in on_cpus if each.hardware.cores >= REFERENCE_CORES] or on_cpus)


def _is_affordable(option: Option, limits: Limits) -> bool:
    return (option.usd or 0) <= (limits.budget_usd or math.inf)


def _is_in_time(option: Option, limits: Limits) -> bool:
    return (option.total_seconds or 0) <= (limits.deadline_seconds or math.inf)


def is_quick_here(option: Option) -> bool:
    return option.hardware.is_local and option.total_seconds is not None and option.total_seconds <= STAY_SECONDS


def _pick(
    affordable: Sequence[Option], in_time: Sequence[Option], unit: Unit, limits: Limits
) -> tuple[Option, list[str]]:
    if quick := [each for each in in_time if is_quick_here(each)]:
        reason = f"It finishes here within {format_limit(STAY_SECONDS)}, so moving it is not worth the trouble."
        return min(quick, key=lambda each: len(each.changes)), [reason]
    if in_time:
        return _best_in_time(in_time, unit)
    reason = f"Nothing meets {phrases.deadline(limits)} on one device: this is the fastest sensible option."
    return ranking.fastest_sensible(affordable), [reason]


def _simpler(pick: Option, allowed: Sequence[Option], standard: Standard) -> Option | None:
    """An option with fewer changes, where the pick's others gain too little in both time and cost."""

    def is_nearly_as_good(other: Option) -> bool:
        leeway = standard.handicap(pick) / standard.handicap(other)
        return seconds(other) <= leeway * seconds(pick) and usd(other) <= leeway * usd(pick)

    simpler = (each for each in allowed if each.tier == pick.tier and len(each.changes) < len(pick.changes))
    good_enough = list(filter(is_nearly_as_good, simpler))
    return ranking.best_value(good_enough) if good_enough else None


def _against_no_changes(
    pick: Option, unchanged: Option | None, as_written: Sequence[Option], unit: Unit, limits: Limits
) -> Iterator[str]:
    for option in as_written:
        if option.id == pick.as_written and not option.fits:
            yield f"As written it does not fit there: it {option.why_not}."
    if unchanged:
        is_dearer = 0 < (1 + ranking.NEAR_SHARE) * usd(pick) < usd(unchanged) < math.inf
        ratio = f", {format_ratio(usd(unchanged) / usd(pick))} the cost" if is_dearer else ""
        yield f"With no changes{ratio}: {_described(unchanged, unit, limits)}."


def _best_in_time(options: Sequence[Option], unit: Unit) -> tuple[Option, list[str]]:
    on_gpus = [each for each in options if each.tier != "cpu"]
    on_cpus = [each for each in options if each.tier == "cpu"]
    if not (on_gpus and on_cpus):
        return ranking.best_value(options), [_why_within(options, unit)]
    use_gpu, why_side = _choose_side(on_gpus, on_cpus, unit)
    side, other_side = (on_gpus, on_cpus) if use_gpu else (on_cpus, on_gpus)
    pick = ranking.best_value(side)
    if better := [each for each in other_side if ranking.beats(each, pick)]:
        overruled = f"{phrases.name(pick)} ({phrases.figures(pick, unit)})"
        comparison = phrases.speed_against(ranking.fastest(on_gpus), reference_cpu(on_cpus))
        return ranking.best_value(better), [f"{comparison}, yet this is both faster and cheaper than {overruled}."]
    return pick, [why_side, *([_why_within(side, unit)] if len(side) > 1 else [])]


def _choose_side(on_gpus: Sequence[Option], on_cpus: Sequence[Option], unit: Unit) -> tuple[bool, str]:
    gpu, cpu = ranking.fastest(on_gpus), reference_cpu(on_cpus)
    comparison = phrases.speed_against(gpu, cpu)
    if seconds(cpu) < CPU_UNDER_SPEEDUP * seconds(gpu):
        return False, f"{comparison}: under {CPU_UNDER_SPEEDUP}x, it belongs on a CPU."
    if seconds(cpu) > GPU_OVER_SPEEDUP * seconds(gpu):
        return True, f"{comparison}: over {GPU_OVER_SPEEDUP}x, it belongs on a GPU."
    # The speed was that of rented cores, so the cost must be too: this machine's few would always be cheaper.
    rented_cpus = [each for each in on_cpus if not each.hardware.is_local] or on_cpus
    gpu, cpu = ranking.best_value(on_gpus), ranking.best_value(rented_cpus)
    if not ranking.are_priced((gpu, cpu)):
        return True, f"{comparison}, and without prices time decides."
    costs = f"{phrases.cost(gpu, unit)} on a GPU, {phrases.cost(cpu, unit)} on a CPU"
    return usd(gpu) <= usd(cpu), f"{comparison}, so cost decides: {costs}."


def _why_within(options: Sequence[Option], unit: Unit) -> str:
    if len({each.as_written or each.id for each in options}) == 1:
        return "It is the only machine that fits and is within the limits."
    kinds = {"CPU option" if each.tier == "cpu" else "GPU option" for each in options}
    if not ranking.are_priced(options):
        return f"It is the fastest {kinds.pop()}: not all have a price, so time decides."
    near = f"{ranking.NEAR_SHARE:.0%}" + (f" or ${ranking.NEAR_USD:g}" if unit == "job" else "")
    return f"It is the fastest {kinds.pop()} within {near} of the cheapest."


def _side_ruled_out(fitting: Sequence[Option], in_time: Sequence[Option], unit: Unit, limits: Limits) -> list[str]:
    tiers_left = {each.tier for each in in_time}
    if not (dropped := [each for each in fitting if each.tier not in tiers_left]):
        return []
    best = ranking.fastest(dropped) if _is_affordable(ranking.fastest(dropped), limits) else ranking.cheapest(dropped)
    return [f"No {'CPU' if best.tier == 'cpu' else 'GPU'} will do. At best: {_described(best, unit, limits)}."]


def _rivals(pick: Option, fitting: Sequence[Option]) -> dict[str, Option]:
    """The cheapest to rent and the fastest, where they improve on the pick."""
    cheapest = ranking.cheapest([each for each in fitting if each.unit_usd is not None] or [pick])
    fastest = ranking.about_fastest(fitting)
    rivals = {"Cheapest": cheapest} if usd(cheapest) < usd(pick) < math.inf else {}
    return rivals | ({"Fastest": fastest} if seconds(fastest) * (1 + ranking.TIE_SHARE) < seconds(pick) else {})


def _described(option: Option, unit: Unit, limits: Limits) -> str:
    fault = "" if _is_in_time(option, limits) else f", which misses {phrases.deadline(limits)}"
    fault = fault if _is_affordable(option, limits) else ", which is over the budget"
    return f"{phrases.name(option)}, {phrases.figures(option, unit)}{fault}"


def _cpu_will_do(options: Sequence[Option], on_cpus: Sequence[Option], unit: Unit, limits: Limits) -> bool:
    """Plenty of RAM holds a large model, but that is no answer if it then takes a year."""
    cpu = ranking.fastest(on_cpus)
    if unit == "job":
        return _is_in_time(cpu, limits)
    return seconds(cpu) <= GPU_OVER_SPEEDUP * seconds(ranking.fastest(options))
