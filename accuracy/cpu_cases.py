"""The published step times on CPUs: timm's models, compiled, at batch 1. They are the only evidence on many cores."""

from pathlib import Path

import split
from step_cases import StepCase, image_case, sampled
from tables import Side, rows

# Each takes a dry run. They are picked by their names, never by their times.
_MODELS = 28


def cpu_step_cases(folder: Path, side: Side) -> list[StepCase]:
    # Older runs repeat these on the same CPUs, with a compiler that has changed much since.
    table = [row for row in rows(folder, "timm_infer_cpu", side) if row["torch"] == "2.4.0"]
    candidates = list(sampled(table))
    models = sorted({row["model"] for row in candidates}, key=split.checksum)[:_MODELS]
    return [image_case("timm_infer_cpu", row, row["model"], "infer") for row in candidates if row["model"] in models]
