"""What the user asked for."""

from collections.abc import Sequence

from msgspec import Struct

from dryfit import units
from dryfit.errors import DryfitError
from dryfit.hardware import catalog
from dryfit.hardware.local import local_machine
from dryfit.hardware.resolve import resolve
from dryfit.hardware.specs import Machine

Amount = str | float | None
"""A number, or text as a user would type it."""


class Request(Struct, frozen=True, kw_only=True):
    machines: tuple[Machine, ...]
    named: bool
    """The user chose the machines, so each must appear in the plan."""
    steps: float | None = None
    epochs: float | None = None
    tokens: float | None = None
    budget_usd: float | None = None
    deadline_seconds: float | None = None
    trials: int = 1
    every_edit: bool = True
    """Predict the gain even of the edits that are not worth making."""

    def __post_init__(self) -> None:
        if len(self.length_flags) > 1:
            raise DryfitError(f"Give the job's length once, not as {' and '.join(self.length_flags)}.")

    @property
    def length_flags(self) -> list[str]:
        lengths = {"--steps": self.steps, "--epochs": self.epochs, "--tokens": self.tokens}
        return [flag for flag, value in lengths.items() if value is not None]


def parse_request(
    names: Sequence[str],
    steps: Amount,
    epochs: Amount,
    tokens: Amount,
    budget: Amount,
    deadline: Amount,
    trials: Amount,
    every_edit: bool = True,
) -> Request:
    """With no names, the candidates are this machine and the priced instances."""
    named = tuple(machine for name in names for machine in resolve(name))
    return Request(
        machines=named or (local_machine(), *catalog.instances()),
        named=bool(names),
        steps=None if steps is None else units.parse_count(steps, "--steps"),
        epochs=None if epochs is None else units.parse_amount(epochs, "--epochs"),
        tokens=None if tokens is None else units.parse_count(tokens, "--tokens"),
        budget_usd=None if budget is None else units.parse_usd(budget, "--budget"),
        deadline_seconds=None if deadline is None else units.parse_duration(deadline, "--deadline"),
        trials=1 if trials is None else units.parse_count(trials, "--trials"),
        every_edit=every_edit,
    )
