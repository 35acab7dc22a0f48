"""One machine, and the option that any recipe gives on it."""

from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.hardware.specs import Machine
from dryfit.planner import coverage, feeding, fit, options
from dryfit.planner.recipes import Edited, Editor, Recipe
from dryfit.planner.request import Request
from dryfit.planner.standards import Standard
from dryfit.predict import capacity
from dryfit.predict.edits.batch import batch_size
from dryfit.predict.estimate import estimate
from dryfit.records.plan import Option
from dryfit.records.workload import Workload

# The edited script allocates in a slightly different order from the rewritten graph, and so fragments differently.
_REWRITTEN_ALLOWANCE = 0.03


class Variant(NamedTuple):
    recipe: Recipe
    option: Option


class Candidate:
    def __init__(self, machine: Machine, id_: str, workload: Workload, request: Request, editor: Editor) -> None:
        self.machine = machine
        self.capture = coverage.capture_for(workload, machine)
        self._workload, self._request, self._editor = workload, request, editor
        self._blank = options.blank(machine, id_)
        self._options: dict[tuple[Recipe, int | None], Option] = {}
        if self.capture:
            self._blank = replace(self._blank, caveats=tuple(coverage.caveats(self.capture, machine)))
            self.as_written = self._options[Recipe(), None] = self._predicted(Edited(self.capture, ()), None)
        else:
            self.as_written = replace(self._blank, why_not=f"has no figures: {coverage.why_uncovered(workload)}")

    def edited(self, recipe: Recipe) -> Option | None:
        """With the script's own workers. ``None`` if the recipe does not apply."""
        edited = self._apply(recipe)
        with self._editor.attempting(" with ".join(step.kind for step in recipe.steps)):
            return edited and self._option(recipe, edited, None)
        return None

    def with_workers(self, recipe: Recipe) -> Option | None:
        """With as many workers as the edited step needs. ``None`` if more would not help."""
        edited, option = self._apply(recipe), self.edited(recipe)
        if not (edited and option and option.feeding):
            return None
        if not (more := feeding.more_workers(option.feeding, self.machine, edited.capture)):
            return None
        workers, change = more
        return self._option(recipe, Edited(edited.capture, (*edited.changes, change)), workers)

    def variant(self, recipe: Recipe, standard: Standard) -> Variant | None:
        """With more workers if they earn their place. ``None`` if the recipe does not apply or is not allowed."""
        edited = self._apply(recipe)
        if not (edited and standard.allows(edited.changes) and (option := self.edited(recipe))):
            return None
        fed = self.with_workers(recipe) if option.fits else None
        return Variant(recipe, min(option, fed or option, key=standard.score))

    def largest_batch(self, option: Option) -> int | None:
        recipe = next((recipe for (recipe, _), each in self._options.items() if each.id == option.id), None)
        edited = None if recipe is None else self._apply(recipe)
        usable_bytes = fit.usable_bytes(self.machine) / (1 + self._allowance(edited) if edited else 1)
        with self._editor.attempting("the largest batch"):
            return edited and capacity.largest_batch(edited.capture, self.machine, usable_bytes)
        return None

    @cached_property
    def batch_size(self) -> int | None:
        with self._editor.attempting("other batch sizes"):
            return batch_size(self.capture.phases[0]) if self.capture else None
        return None

    def _apply(self, recipe: Recipe) -> Edited | None:
        return self._editor.apply(recipe, self.capture) if self.capture else None

    def _option(self, recipe: Recipe, edited: Edited, workers: int | None) -> Option:
        if (recipe, workers) not in self._options:
            option = options.against(self.as_written, self._predicted(edited, workers))
            self._options[recipe, workers] = replace(option, id=option.id + recipe.tag + "+workers" * bool(workers))
        return self._options[recipe, workers]

    def _allowance(self, edited: Edited) -> float:
        pairs = zip(edited.capture.phases, self.capture.phases if self.capture else (), strict=True)
        is_rewritten = any(new.graph is not old.graph for new, old in pairs)
        return _REWRITTEN_ALLOWANCE if is_rewritten and self.machine.gpu else 0.0

    def _predicted(self, edited: Edited, workers: int | None) -> Option:
        predicted = estimate(self._workload, edited.capture, self.machine, workers=workers)
        predicted = replace(predicted, needed_bytes=round(predicted.needed_bytes * (1 + self._allowance(edited))))
        blank = replace(self._blank, changes=edited.changes)
        return options.with_figures(blank, predicted, self.machine, edited.capture, self._workload, self._request)
