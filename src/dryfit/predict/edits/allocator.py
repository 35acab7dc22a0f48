"""Let the caching allocator map pages as it needs them, so that free memory is never stranded in a segment."""

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

# Of the names that torch reads, this one comes first, and every release knows it.
_EDIT = "run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def expandable_segments(phase: GraphPhase) -> Edit | None:
    """Limits on splitting are dropped, since they would only keep blocks from being reused."""
    if phase.allocator.expandable_segments:
        return None
    settings = replace(phase.allocator, expandable_segments=True, max_split_size_mb=None, roundup_power2_divisions=())
    return Edit(replace(phase, allocator=settings), Change("expandable-segments", _EDIT, changes_numerics=False))
