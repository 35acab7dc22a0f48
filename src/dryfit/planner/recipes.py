"""Sets of edits, and what they make of a capture. A new graph is dear, so each is made once for all machines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.edits import allocator, batch, compiling, layout, optimizer, precision, recomputation, syncs
from dryfit.predict.edits.edit import Edit
from dryfit.records.plan import Change
from dryfit.records.workload import Capture

# In the order in which they are applied. Recipes that begin alike share that much of the work.
_EDITS: dict[str, Callable[..., Edit | None]] = {
    "mixed-precision": precision.mixed_precision,
    "tf32": precision.tf32,
    "channels-last": layout.channels_last,
    "fused-optimizer": optimizer.fused_optimizer,
    "remove-sync": syncs.without_syncs,
    "recomputation": recomputation.recomputed,
    "micro-batch": batch.micro_batches,
    "compile": compiling.compiled,
    "expandable-segments": allocator.expandable_segments,
}


class Step(NamedTuple):
    kind: str
    """As in ``Change``."""
    arguments: tuple[str | int, ...] = ()


TF32 = Step("tf32")
CHANNELS_LAST = Step("channels-last")
FUSED_OPTIMIZER = Step("fused-optimizer")
REMOVE_SYNC = Step("remove-sync")
RECOMPUTATION = Step("recomputation")
COMPILE = Step("compile")
EXPANDABLE_SEGMENTS = Step("expandable-segments")


def mixed_precision(dtype: str) -> Step:
    return Step("mixed-precision", (dtype,))


def micro_batches(parts: int) -> Step:
    return Step("micro-batch", (parts,))


class Recipe(NamedTuple):
    """At most one step of each kind, in the order in which they are applied."""

    steps: tuple[Step, ...] = ()

    def plus(self, step: Step) -> "Recipe":
        order = list(_EDITS)
        return Recipe(tuple(sorted((*self.minus(step).steps, step), key=lambda each: order.index(each.kind))))

    def minus(self, step: Step) -> "Recipe":
        return Recipe(tuple(each for each in self.steps if each.kind != step.kind))

    def has(self, kind: str) -> bool:
        return any(step.kind == kind for step in self.steps)

    @property
    def parts(self) -> int:
        """Into how many micro-batches each batch is split."""
        return next((int(step.arguments[0]) for step in self.steps if step.kind == "micro-batch"), 1)

    @property
    def tag(self) -> str:
        """What it adds to an option's id."""
        return "".join("+" + "-".join(map(str, (step.kind, *step.arguments))) for step in self.steps)


class Edited(NamedTuple):
    capture: Capture
    changes: tuple[Change, ...]


class Editor:
    def __init__(self) -> None:
        self._made: dict[tuple[int, Recipe], Edited | None] = {}
        self.failures: dict[str, str] = {}
        """A note for each kind of error met."""

    @contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """A graph that an edit cannot handle must not cost the user the plan of the job as written."""
        try:
            yield
        except Exception as error:
            self.failures.setdefault(repr(error), f"A bug in dryfit kept it from predicting {what}: {error!r}.")

    def apply(self, recipe: Recipe, capture: Capture) -> Edited | None:
        """``None`` if any step does not apply."""
        if not recipe.steps:
            return Edited(capture, ())
        key = id(capture), recipe
        if key not in self._made:
            before = self.apply(Recipe(recipe.steps[:-1]), capture)
            self._made[key] = None
            with self.attempting(recipe.steps[-1].kind):
                self._made[key] = before and _with_step(before, recipe.steps[-1])
        return self._made[key]


def _with_step(before: Edited, step: Step) -> Edited | None:
    phases = before.capture.phases
    edits = [_EDITS[step.kind](phase, *step.arguments) for phase in phases]
    changes = dict.fromkeys(edit.change for edit in edits if edit)
    if not changes:
        return None
    edited = tuple(edit.phase if edit else phase for edit, phase in zip(edits, phases, strict=True))
    return Edited(replace(before.capture, phases=edited), (*before.changes, *changes))
