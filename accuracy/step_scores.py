"""Set predicted step times beside the published ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cpu_cases import cpu_step_cases
from finetune_cases import finetune_step_cases
from step_cases import StepCase, dry_run, step_cases
from tables import Side

from dryfit.predict.estimate import estimate


class StepScore(NamedTuple):
    case: StepCase
    seconds: float
    seconds_range: tuple[float, float]

    @property
    def error(self) -> float:
        return self.seconds / self.case.seconds - 1

    @property
    def in_range(self) -> bool:
        return self.seconds_range[0] <= self.case.seconds <= self.seconds_range[1]


def step_scores(folder: Path, side: Side) -> Iterator[StepScore]:
    cases = [*step_cases(folder, side), *finetune_step_cases(folder, side), *cpu_step_cases(folder, side)]
    for case, workload, capture in dry_run(cases):
        predicted = estimate(workload, capture, case.machine)
        yield StepScore(case, predicted.step_seconds, predicted.step_seconds_range)
