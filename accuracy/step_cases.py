"""The published step times, each with the script and arguments that do what was timed.

The timm tables are too large to dry-run whole. They are sampled by the models' names, never by their times.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import split
from captures import captured
from msgspec.structs import replace
from split import Row
from tables import Side, machine_of, rows

from dryfit.hardware.catalog import cpu_named
from dryfit.hardware.specs import Machine
from dryfit.records.workload import Capture, GraphPhase, Workload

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
    kind: Literal["transformer", "image", "layer"]
    trains: bool
    model: str
    job: str
    arguments: tuple[str, ...]
    machine: Machine
    unseen_device: bool
    seconds: float
    row: Row

    def is_comparable(self, phase: GraphPhase) -> bool:
        """False where today's timm does not run what was timed."""
        published = self.row.get("params_m")
        if published and abs(phase.parameters / 1e6 - float(published)) > 0.011:
            return False
        # Since then many models have swapped torch's layer norm for timm's, which --fast-norm changes.
        has_layer_norm = any(call.name == "aten.native_layer_norm" for call in phase.graph.calls)
        return not (has_layer_norm and (self.table, self.row.get("torch")) == ("timm_infer_gpu", "2.4.0"))


def step_cases(folder: Path, side: Side) -> list[StepCase]:
    sources = (_language, _timm_training, _timm_inference, _lambda, _nvidia, _small_batches)
    return [case for source in sources for case in source(folder, side)]


def dry_run(cases: Iterable[StepCase]) -> Iterator[tuple[StepCase, Workload, Capture]]:
    """Each case that today's libraries can repeat."""
    changed: set[tuple[str, str, str | None]] = set()
    for case in sorted(cases, key=lambda each: each.arguments):
        if (model := (case.table, case.model, case.row.get("torch"))) not in changed:
            workload, capture = captured(case.job, case.arguments, case.machine.gpu)
            if case.is_comparable(capture.phases[0]):
                yield case, workload, capture
            else:
                changed.add(model)


def _case(table: str, row: Row, model: str, job: str, arguments: list[str], *, trains: bool) -> StepCase:
    kind: Literal["transformer", "image"] = "transformer" if job == "language" else "image"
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


def image_case(table: str, row: Row, model: str, mode: str, *flags: str) -> StepCase:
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
        yield image_case("timm_train", row, row["model"], "train", "--unfused-attention")


def _timm_inference(folder: Path, side: Side) -> Iterator[StepCase]:
    # Runs from before torch 2.4 repeat these on the same card, and those in bf16 nearly so.
    recent = [row for row in rows(folder, "timm_infer_gpu", side) if row["torch"] in ("2.4.0", "2.9.1")]
    for row in sampled([row for row in recent if row["precision"] == "amp_fp16"]):
        if row["compile"] == "1" and row["torch"] == "2.4.0":
            continue  # its compiler is not the one that is modelled
        # The table does not say so, but the fitting side shows that these options of timm's were on.
        options = ["--fast-norm", *["--reparameterize"] * (row["torch"] == "2.9.1")]
        yield image_case("timm_infer_gpu", row, row["model"], "infer", *options)


def sampled(table: list[Row]) -> Iterator[Row]:
    """A few models of each family that timm still has, each at the image size that most of its rows share."""
    import timm

    known = set(timm.list_models())
    families: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in table:
        if row["model"] in known:
            families[split.image_family(row["model"])][row["model"]].append(row)
    for family, models in sorted(families.items()):
        for model in sorted(models, key=split.checksum)[: _MODELS_OF_COMMON_FAMILIES.get(family, _MODELS_PER_FAMILY)]:
            sizes = Counter(row["img_size"] for row in models[model])
            commonest = max(sorted(sizes), key=sizes.__getitem__)
            yield from (row for row in models[model] if row["img_size"] == commonest)


def _lambda(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "lambda_resnet50", side):
        # A laptop's GPU has no one power limit.
        if "Laptop" not in row["gpu"]:
            yield image_case("lambda_resnet50", row, "resnet50", "train")


def _nvidia(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "nvidia_convnets", side):
        yield image_case("nvidia_convnets", row, _NVIDIA_MODELS[row["model"]], "train")


def _small_batches(folder: Path, side: Side) -> Iterator[StepCase]:
    for row in rows(folder, "torchvision_small_batch", side):
        if row["batch_confirmed"] == "1":
            trains = row["mode"] == "train"
            # Launch-bound steps are slower in fp32 than in fp16, so the timing took in the batch's copy.
            flags = ["--half"] * (row["precision"] != "fp32") + ["--backward"] * trains
            arguments = [row["model"], f"--batch={_batch(row)}", *flags]
            case = _case("torchvision_small_batch", row, row["model"], "small_batch", arguments, trains=trains)
            if row["folder"].endswith("dgx-a100") and (cpu := cpu_named("epyc-7742")):
                case = case._replace(machine=replace(case.machine, cpu=cpu))
            yield case
