"""Set predicted memory and verdicts beside the published runs: `python memory_scores.py FOLDER SIDE`."""

import argparse
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, get_args

from captures import captured
from memory_cases import MemoryCase, memory_cases
from tables import Side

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

    @property
    def name(self) -> str:
        return f"{' '.join(self.case.arguments)} on {self.case.machine.id}"


def memory_scores(cases: Iterable[MemoryCase]) -> Iterator[MemoryScore]:
    for case in cases:
        workload, capture = captured(case.job, case.arguments, case.machine.gpu)
        if case.is_comparable(capture.phases[0]):
            yield MemoryScore(case, estimate(workload, capture, case.machine))


def report(scores: list[MemoryScore]) -> Iterator[str]:
    yield from _errors("Peak allocated", [(each.allocated_error, each.name) for each in scores])
    yield from _errors("Peak reserved", [(each.reserved_error, each.name) for each in scores])
    yield from _verdicts('"Fits" of a run that ran out of memory', [each for each in scores if not each.case.ran])
    yield from _verdicts('"Does not fit" of a run that ran', [each for each in scores if each.case.ran])


def _error(predicted: int, measured: int | None) -> float | None:
    return predicted / measured - 1 if measured else None


def _errors(title: str, errors: list[tuple[float | None, str]]) -> Iterator[str]:
    if known := [(error, name) for error, name in errors if error is not None]:
        yield f"{title}: {statistics.mean(abs(error) for error, _ in known):.1%} over {len(known)} runs"
        yield from (f"  {error:+7.1%}  {name}" for error, name in sorted(known))


def _verdicts(title: str, scores: list[MemoryScore]) -> Iterator[str]:
    wrong = [each for each in scores if each.fits != each.case.ran]
    yield f"{title}: {len(wrong)} of {len(scores)}"
    for each in wrong:
        yield f"  needs {each.predicted.needed_bytes / usable_bytes(each.case.machine):.2f} of the room  {each.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("side", choices=get_args(Side))
    options = parser.parse_args()
    print(*report(list(memory_scores(memory_cases(options.folder, options.side)))), sep="\n")


if __name__ == "__main__":
    main()
