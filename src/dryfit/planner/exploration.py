"""The order of the search: every machine as written, edits where they could win, then advice where it is read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.planner import contenders, menu, no_verdict
from dryfit.planner.advice import Help, help_on
from dryfit.planner.candidate import Candidate, Variant
from dryfit.planner.decision import Decision
from dryfit.planner.recipes import Editor, Recipe
from dryfit.planner.request import Request
from dryfit.planner.search import best_variant
from dryfit.planner.standards import ASSUMED, OFFERED
from dryfit.planner.verdict import decide
from dryfit.records.plan import Advice, Limits, Option, Unit
from dryfit.records.workload import Workload


class Findings(NamedTuple):
    options: list[Option]
    """Machine by machine, each as written first."""
    contending: list[Option]
    """Those that may have a row in the table, which edits tried alone may not."""
    decision: Decision
    advice: tuple[Advice, ...]
    offer: Option | None
    """What the verdict would be if the numerics might change, where that differs."""
    batch_size: int | None
    """As written, on the pick's machine or else the first with advice."""
    failures: tuple[str, ...]


class Exploration:
    def __init__(self, workload: Workload, request: Request, unit: Unit, limits: Limits) -> None:
        self._unit, self._limits, self._named = unit, limits, request.named
        self._every_edit = request.every_edit
        self._editor = Editor()
        candidates = _candidates(workload, request, self._editor)
        self._options = {each: {each.as_written.id: each.as_written} for each in candidates}

    def findings(self) -> Findings:
        same_numerics = self._edit_contenders(self._add_workers())
        decision = self._decide()
        focus = self._focus(decision, same_numerics)
        helps = {each: help_on(each, same_numerics.get(each), every_edit=self._every_edit) for each in focus}
        for candidate, help_ in helps.items():
            self._add(candidate, help_.best)
            if not self._named:
                self._share(help_, list(same_numerics))
        offer = self._offer()
        contending = self._rows(list(helps.values()), decision.pick) if self._named else self._all()
        for candidate, help_ in helps.items():
            self._complete(candidate, help_, decision.pick)
        if offer and not decision.pick:
            decision = no_verdict.unless_numerics_change(decision, offer, self._unit)
        picked = (each for each in helps if decision.pick and decision.pick.id in self._options[each])
        batch_size = next((each.batch_size for each in (*picked, *helps)), None)
        advice = tuple(each.record() for each in helps.values())
        failures = tuple(self._editor.failures.values())
        return Findings(self._all(), contending, decision, advice, offer, batch_size, failures)

    def _add_workers(self) -> dict[Candidate, Option]:
        """Returns each machine's best option so far that the verdict may pick."""
        plain = {}
        for candidate in self._options:
            self._add(candidate, candidate.variant(Recipe(), OFFERED))
            plain[candidate] = min(self._options[candidate].values(), key=ASSUMED.score)
        return plain

    def _edit_contenders(self, plain: dict[Candidate, Option]) -> dict[Candidate, Variant | None]:
        found = dict(contenders.improved(plain, self._decide().pick, named=self._named))
        for candidate, variant in found.items():
            self._add(candidate, variant)
        return found

    def _focus(self, decision: Decision, contending: dict[Candidate, Variant | None]) -> list[Candidate]:
        """The machines named, or the pick's. With no pick, the one that could be had by changing the numerics."""
        if self._named:
            return [each for each in self._options if each.capture]
        option = decision.pick
        if option is None:
            for candidate in contending:
                self._add(candidate, best_variant(candidate, OFFERED))
            option = self._offer()
        return [each for each, options in self._options.items() if option and option.id in options]

    def _share(self, help_: Help, contending: Sequence[Candidate]) -> None:
        """In half precision another GPU may be the better buy. The graph is made already, so it costs little to see."""
        if not (help_.best and help_.best.option.changes_numerics):
            return
        recipe, most_gpus = help_.best.recipe, help_.as_written.hardware.gpus
        for candidate in contending:
            is_on_menu = set(recipe.steps) <= set(menu.all_edits(candidate.machine, recipe.parts))
            if is_on_menu and candidate.machine.gpus <= most_gpus:
                self._add(candidate, candidate.variant(recipe, OFFERED))

    def _offer(self) -> Option | None:
        pick = decide(self._all(), self._unit, self._limits, named=self._named, standard=OFFERED).pick
        return pick if pick and not ASSUMED.allows(pick.changes) else None

    def _rows(self, helps: Sequence[Help], pick: Option | None) -> list[Option]:
        bests = [variant.option for each in helps for variant in (each.same_numerics, each.best) if variant]
        return [each for each in self._all() if not each.changes or each is pick or each in bests]

    def _complete(self, candidate: Candidate, help_: Help, pick: Option | None) -> None:
        options = self._options[candidate]
        options.update((each.id, each) for each in help_.options)
        picked = [pick.id] if pick and pick.id in options else []
        for id_ in {*picked, candidate.as_written.id} if self._named or not picked else picked:
            options[id_] = replace(options[id_], largest_batch=candidate.largest_batch(options[id_]))

    def _decide(self) -> Decision:
        return decide(self._all(), self._unit, self._limits, named=self._named)

    def _add(self, candidate: Candidate, variant: Variant | None) -> None:
        if variant and variant.option.fits:
            self._options[candidate][variant.option.id] = variant.option

    def _all(self) -> list[Option]:
        return [option for options in self._options.values() for option in options.values()]


def _candidates(workload: Workload, request: Request, editor: Editor) -> Iterator[Candidate]:
    seen: Counter[str] = Counter()
    for machine in request.machines:
        seen[machine.id] += 1
        id_ = machine.id if seen[machine.id] == 1 else f"{machine.id}#{seen[machine.id]}"
        yield Candidate(machine, id_, workload, request, editor)
