"""The step times of the published fine-tuning runs, which are the only ones of transformers in training."""

from pathlib import Path

from memory_cases import finetunes
from step_cases import StepCase
from tables import Side


def finetune_step_cases(folder: Path, side: Side) -> list[StepCase]:
    return [
        StepCase(run.table, "transformer", True, run.model, run.job, run.arguments, run.machine, False, seconds, {})
        for run in finetunes(folder, side)
        if (seconds := run.step_seconds)
    ]
