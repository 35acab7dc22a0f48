"""Set predicted memory and verdicts beside the published runs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from captures import captured
from memory_cases import MemoryCase

from dryfit.planner.fit import usable_bytes
from dryfit.predict.estimate import estimate
from dryfit.records.estimate import Estimate


class MemoryScore(NamedTuple):
    case: MemoryCase
    predicted: Estimate

    @property
    def fits(self) -> bool:
        """By the GPU alone, since the tables do not describe their hosts."""
        return self.predicted.needed_bytes <= usable_bytes(self.case.machine)

    @property
    def allocated_error(self) -> float | None:
        return _error(self.predicted.peak_allocated_bytes, self.case.allocated_bytes)

    @property
    def reserved_error(self) -> float | None:
        return _error(self.predicted.peak_reserved_bytes, self.case.reserved_bytes)


def memory_scores(cases: Iterable[MemoryCase]) -> Iterator[MemoryScore]:
    for case in cases:
        workload, capture = captured(case.job, case.arguments, case.machine.gpu)
        if case.is_comparable(capture.phases[0]):
            yield MemoryScore(case, estimate(workload, capture, case.machine))


def _error(predicted: int, measured: int | None) -> float | None:
    return predicted / measured - 1 if measured else None
