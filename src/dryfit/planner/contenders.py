"""Which machines are worth editing the job for: those named, or else those that could then win."""

from collections.abc import Iterator, Mapping, Sequence

from dryfit.planner.candidate import Candidate, Variant
from dryfit.planner.ranking import seconds, usd
from dryfit.planner.search import best_variant
from dryfit.planner.shrinking import is_hopeless
from dryfit.planner.standards import ASSUMED
from dryfit.planner.verdict import STAY_SECONDS, is_quick_here
from dryfit.records.plan import Option

# Edits help all GPUs about alike, so they seldom make up for a machine that is this much slower and dearer.
_LEAD = 1.25


def improved(
    plain: Mapping[Candidate, Option], leader: Option | None, *, named: bool
) -> Iterator[tuple[Candidate, Variant | None]]:
    """Each contender with its best edits that keep the numerics.

    ``plain`` has each machine's best option without edits to the model, and ``leader`` is the pick among those.
    """
    if named:
        yield from ((each, best_variant(each, ASSUMED)) for each in plain)
        return
    settled: set[str | None] = set()
    for candidate in sorted(_could_win(plain, leader), key=lambda each: plain[each].hardware.usd_per_hour or 0):
        gpu = plain[candidate].hardware.gpu
        if gpu is None or gpu not in settled or plain[candidate] is leader:
            best = best_variant(candidate, ASSUMED)
            yield candidate, best
            if best and _host_keeps_up(best.option):
                settled.add(gpu)


def _could_win(plain: Mapping[Candidate, Option], leader: Option | None) -> Iterator[Candidate]:
    if leader and is_quick_here(leader):
        yield from (each for each, option in plain.items() if option is leader)
        return
    front = _unbeaten([option for option in plain.values() if option.fits])
    for candidate, option in plain.items():
        is_close = option.tier != "cpu" and not is_hopeless(candidate) and not _is_outclassed(option, front)
        if is_close or option is leader or _is_nearly_quick_here(option):
            yield candidate


def _unbeaten(options: Sequence[Option]) -> list[Option]:
    front: list[Option] = []
    for option in sorted(options, key=usd):
        if not front or seconds(option) < seconds(front[-1]):
            front.append(option)
    return front


def _is_outclassed(option: Option, others: Sequence[Option]) -> bool:
    return any(_LEAD * seconds(other) < seconds(option) and _LEAD * usd(other) < usd(option) for other in others)


def _is_nearly_quick_here(option: Option) -> bool:
    return option.hardware.is_local and (option.total_seconds or 2 * STAY_SECONDS) < _LEAD * STAY_SECONDS


def _host_keeps_up(option: Option) -> bool:
    """Then the same GPU on a dearer host has nothing to add."""
    return option.starved is None and option.bottleneck != "launch"
