"""What would help on a machine that the user cares about: each edit alone, and the best sets of them."""

from collections.abc import Sequence
from typing import NamedTuple

from dryfit.planner import menu
from dryfit.planner.candidate import Candidate, Variant
from dryfit.planner.recipes import Recipe
from dryfit.planner.search import best_variant
from dryfit.planner.shrinking import splits
from dryfit.planner.standards import OFFERED
from dryfit.records.plan import Advice, Option


class Help(NamedTuple):
    as_written: Option
    alone: Sequence[Option]
    same_numerics: Variant | None
    best: Variant | None

    @property
    def options(self) -> list[Option]:
        return [*(each.option for each in (self.same_numerics, self.best) if each), *self.alone]

    def record(self) -> Advice:
        return Advice(
            as_written=self.as_written.id,
            alone=tuple(each.id for each in self.alone),
            same_numerics=self.same_numerics.option.id if self.same_numerics else None,
            best=self.best.option.id if self.best else None,
        )


def help_on(candidate: Candidate, same_numerics: Variant | None) -> Help:
    found = [each for each in (same_numerics, best_variant(candidate, OFFERED)) if each]
    best = min(found, key=lambda each: OFFERED.score(each.option), default=None)
    # Micro-batches are of the size that a set of edits needs, or else the largest.
    parts = [*(each.recipe.parts for each in found if each.recipe.parts > 1), *splits(candidate), 2][0]
    edits = (candidate.edited(Recipe().plus(step)) for step in menu.all_edits(candidate.machine, parts))
    alone = [each for each in (candidate.with_workers(Recipe()), *edits) if each]
    return Help(candidate.as_written, alone, _if_changed(same_numerics), _if_changed(best))


def _if_changed(variant: Variant | None) -> Variant | None:
    return variant if variant and variant.option.changes else None
