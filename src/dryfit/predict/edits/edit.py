"""What every edit gives."""

from typing import NamedTuple

from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase


class Edit(NamedTuple):
    phase: GraphPhase
    """As a dry run of the edited script would record it."""
    change: Change


def at(*locations: str) -> str:
    """`` (train.py:12, train.py:20)``, to follow the words for an edit. Empty if no line is known."""
    known = dict.fromkeys(filter(None, locations))
    return f" ({', '.join(known)})" if known else ""
