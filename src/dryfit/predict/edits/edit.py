"""What every edit gives."""

from typing import NamedTuple

from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase


class Edit(NamedTuple):
    phase: GraphPhase
    """As a dry run of the edited script would record it."""
    change: Change
