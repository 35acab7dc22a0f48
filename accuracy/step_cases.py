"""The published step times, each with the script and arguments that do what was timed.

The timm tables are too large to dry-run whole. They are sampled by the models' names, never by their times.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import split
from split import Row
from tables import Side, machine_of, rows

from dryfit.hardware.specs import Machine

_MODELS_PER_FAMILY = 2
# For the families that hold a tenth of the rows and that people train most.
_MODELS_OF_COMMON_FAMILIES = dict.fromkeys(("resnet", "vit", "efficientnet"), 8)
_NVIDIA_MODELS = {
    "resnet50": "resnet50",
    "resnext101-32x4d": "resnext101_32x4d",
    "se-resnext101-32x4d": "seresnext101_32x4d",
}
_PRECISIONS = {"amp": "amp_fp16", "tf32": "fp32", "pure_fp16": "fp16"}
_LANGUAGE_SIZES = {
    **{name: name for name in ("layers", "hidden", "heads", "ffn", "vocab")},
    **{"positions": "max_positions", "batch": "global_batch", "length": "seq_len"},
}


class StepCase(NamedTuple):
    table: str
    kind: Literal["transformer", "image"]
    trains: bool
    model: str
    job: str
    arguments: tuple[str, ...]
    machine: Machine
    unseen_device: bool
    seconds: float
    row: Row

    def is_same_model(self, parameters: int) -> bool:
        """False if timm has changed the model since it was timed."""
        published = self.row.get("params_m")
        return not published or abs(parameters / 1e6 - float(published)) < 0.011


def step_cases(folder: Path, side: Side) -> list[StepCase]:
    sources = (_language, _timm_training, _timm_inference, _lambda, _nvidia, _small_batches)
    return [case for source in sources for case in source(folder, side)]


def _case(table: str, row: Row, model: str, job: str, arguments: list[str], *, trains: bool) -> StepCase:
    kind: Literal["transformer", "image"] = "image" if job == "image" else "transformer"
    unseen = split.device_is_held_out(split.device_of(row))
    seconds = float(row["step_ms"]) / 1e3
    return StepCase(table, kind, trains, model, job, tuple(arguments), machine_of(row), unseen, seconds, row)


def _language(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "neusight_e2e", side):
        # The table does not say which of Switch's layers have experts.
        if row["hf_model_type"] != "switch_transformers":
            sizes = [f"--{option}={row[column]}" for option, column in _LANGUAGE_SIZES.items()]
            arguments = [row["hf_model_type"], *sizes, *["--compile"] * (row["compile"] == "1")]
            yield _case("neusight_e2e", row, row["model"], "language", arguments, trains=False)


def _image(table: str, row: Row, model: str, mode: str, *flags: str) -> StepCase:
    arguments = [
        model,
        f"--mode={mode}",
        f"--batch={_batch(row)}",
        f"--size={row.get('img_size', 224)}",
        f"--precision={_PRECISIONS.get(row['precision'], row['precision'])}",
        f"--layout={row.get('layout', 'nchw')}",
        *["--compile"] * (row.get("compile") == "1"),
        *flags,
    ]
    return _case(table, row, model.rpartition(":")[2], "image", arguments, trains=mode != "infer")


def _batch(row: Row) -> int:
    return int(float(row.get("batch") or row["batch_per_gpu"]))


def _timm_training(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in sampled(rows(folder, "timm_train", side)):
        yield _image("timm_train", row, row["model"], "train", "--unfused-attention")


def _timm_inference(folder: Path, side: Side) -> Iterator[StepCase]:
    # Runs from before torch 2.4 repeat these on the same card, and those in bf16 nearly so.
    recent = [row for row in rows(folder, "timm_infer_gpu", side) if row["torch"] in ("2.4.0", "2.9.1")]
    for row in sampled([row for row in recent if row["precision"] == "amp_fp16"]):
        yield _image("timm_infer_gpu", row, row["model"], "infer")


def sampled(table: list[Row]) -> Iterator[Row]:
    """A few models of each family that timm still has, each at the size and batch that most of its rows share."""
    import timm

    known = set(timm.list_models())
    families: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in table:
        if row["model"] in known:
            families[split.image_family(row["model"])][row["model"]].append(row)
    for family, models in sorted(families.items()):
        for model in sorted(models, key=split.checksum)[: _MODELS_OF_COMMON_FAMILIES.get(family, _MODELS_PER_FAMILY)]:
            shapes = Counter((row["img_size"], _batch(row)) for row in models[model])
            commonest = max(sorted(shapes), key=shapes.__getitem__)
            yield from (row for row in models[model] if (row["img_size"], _batch(row)) == commonest)


def _lambda(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "lambda_resnet50", side):
        # A laptop's GPU has no one power limit.
        if "Laptop" not in row["gpu"]:
            yield _image("lambda_resnet50", row, "resnet50", "train")


def _nvidia(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "nvidia_convnets", side):
        yield _image("nvidia_convnets", row, _NVIDIA_MODELS[row["model"]], "train")


def _small_batches(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "torchvision_small_batch", side):
        if row["batch_confirmed"] == "1":
            mode = "backward" if row["mode"] == "train" else "infer"
            yield _image("torchvision_small_batch", row, f"torchvision:{row['model']}", mode)
