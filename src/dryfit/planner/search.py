"""The best set of edits on one machine: first make the job fit, then add each edit that earns its place."""

from dryfit.planner import menu, recipes
from dryfit.planner.candidate import Candidate, Variant
from dryfit.planner.ranking import seconds
from dryfit.planner.recipes import Recipe, Step
from dryfit.planner.shrinking import lightened, shrunk
from dryfit.planner.standards import Standard
from dryfit.records.plan import Option

# The compiler saves memory itself.
_NEEDLESS_ONCE_COMPILED = ("recomputation", "micro-batch")
# These save about as many seconds whatever else is changed, so what they save alone says what they would add.
_INDEPENDENT = (recipes.FUSED_OPTIMIZER, recipes.REMOVE_SYNC)
_SUPERSEDED_BY = {recipes.TF32: "mixed-precision"}


def best_variant(candidate: Candidate, standard: Standard) -> Variant | None:
    """``None`` if nothing fits."""
    half = None if standard.keeps_numerics else menu.half_precision(candidate.machine)
    # Half precision may pay only with other edits, such as channels_last, so it is tried with them.
    in_half = half and _grown(candidate, Recipe().plus(half), standard)
    if half and in_half and _earns_its_place_alone(candidate, half, standard):
        return in_half
    found = [each for each in (_grown(candidate, Recipe(), standard), in_half) if each]
    return min(found, key=lambda each: standard.score(each.option), default=None)


def _earns_its_place_alone(candidate: Candidate, step: Step, standard: Standard) -> bool:
    plain, edited = (candidate.variant(recipe, standard) for recipe in (Recipe(), Recipe().plus(step)))
    return bool(plain and edited and seconds(edited.option) * standard.handicap(edited.option) < seconds(plain.option))


def _grown(candidate: Candidate, start: Recipe, standard: Standard) -> Variant | None:
    first = candidate.variant(start, standard)
    best = first and shrunk(candidate, first, standard)
    if best is None:
        return None
    steps = menu.speed_edits(candidate.machine)
    # A fixed saving counts for more once the step is faster.
    for step in (*steps, *(each for each in steps if each in _INDEPENDENT)):
        faster = _could_pay(candidate, best, step, standard) and candidate.variant(best.recipe.plus(step), standard)
        if faster and standard.score(faster.option) < standard.score(best.option):
            best = faster
    if not best.recipe.has("compile"):
        return best
    doubtful = [step for step in best.recipe.steps if step.kind in _NEEDLESS_ONCE_COMPILED]
    return lightened(candidate, best, doubtful, standard)


def _could_pay(candidate: Candidate, best: Variant, step: Step, standard: Standard) -> bool:
    """What can be told without making the graph."""
    option = best.option
    is_short = option.total_seconds is not None and option.total_seconds <= standard.seconds
    is_held_by_input = option.bottleneck in ("input", "storage") and bool(
        option.feeding and option.feeding.limit in ("cores", "storage")
    )
    if is_short or is_held_by_input or step in best.recipe.steps or best.recipe.has(_SUPERSEDED_BY.get(step, "")):
        return False
    return step not in _INDEPENDENT or _saves_enough_alone(candidate, option, step, standard)


def _saves_enough_alone(candidate: Candidate, best: Option, step: Step, standard: Standard) -> bool:
    plain, edited = (candidate.variant(recipe, standard) for recipe in (Recipe(), Recipe().plus(step)))
    if not (plain and edited):
        return False
    is_hidden_by_input = not plain.option.fits and plain.option.starved is not None
    saved_seconds = seconds(plain.option) - seconds(edited.option)
    return is_hidden_by_input or standard.speedup * (seconds(best) - saved_seconds) < seconds(best)
