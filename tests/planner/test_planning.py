"""Plans of hand-made Workloads, through the real predictor and catalog."""

import json

import pytest
from msgspec.structs import replace
from workloads import Trace, loader, mlp_job, workload_of

import dryfit
from dryfit.hardware.resolve import resolve
from dryfit.planner.fit import shortfall
from dryfit.predict.estimate import estimate
from dryfit.records.workload import Length, LongestBatch, Validity

HEAVY = {"layers": 30, "width": 4096, "batch": 4096, "dtype": "bfloat16", "steps": 50_000}
AMPERE_ON = Validity(capabilities=((8, 0), (8, 6), (8, 9), (9, 0), (10, 0)), reasons=("train.py:7 bf16",))


def predicted(workload, name, **keywords):
    return estimate(workload, workload.captures[0], resolve(name)[0], **keywords)


def test_a_small_job_stays_here():
    assert dryfit.plan(mlp_job(width=64)).verdict.option == "local"


def test_heavy_products_go_to_one_gpu():
    verdict = dryfit.plan(mlp_job(**HEAVY)).verdict
    assert verdict.tier == "single-gpu"


def test_a_starved_gpu_gets_workers_and_is_told_what_it_lacks():
    workload = mlp_job(**HEAVY, loader=loader(cpu_seconds=2.0))
    result = dryfit.plan(workload, on="aws:p5.4xlarge")
    as_written, changed, *_ = result.options
    assert (as_written.changes, as_written.bottleneck, result.pick) == ((), "input", changed)
    assert changed.changes[0].edit == "set num_workers=16 in the DataLoader at train.py:10"
    assert changed.step_seconds == predicted(workload, "aws:p5.4xlarge", workers=16).step_seconds
    assert changed.speedup == pytest.approx(as_written.total_seconds / changed.total_seconds)
    assert f"needs {changed.feeding.cores_needed} cores (vCPUs) and has 16" in changed.starved


def test_the_edit_names_every_loader_that_the_prediction_changes():
    workload = mlp_job(**HEAVY, loader=loader(cpu_seconds=2.0))
    (capture,) = workload.captures
    (phase,) = capture.phases
    validation = replace(phase.loaders[0], location="train.py:11", cpu_seconds=3.0)
    capture = replace(capture, phases=(replace(phase, loaders=(*phase.loaders, validation)),))
    pick = dryfit.plan(replace(workload, captures=(capture,)), on="aws:p5.4xlarge").pick
    assert pick.changes[0].edit.endswith("DataLoaders at train.py:10 and train.py:11")


def test_workers_that_would_repeat_an_iterable_dataset_are_only_offered():
    result = dryfit.plan(mlp_job(**HEAVY, loader=loader(cpu_seconds=0.5, iterable=True)), on="h100")
    assert result.options[1].changes[0].changes_numerics
    assert result.pick.changes == ()


def test_a_job_too_big_for_one_gpu_is_told_so_with_numbers():
    plan = dryfit.plan(mlp_job(layers=400, width=8192, batch=4096, steps=100_000)).plan
    assert plan.verdict is None
    assert "fits no single GPU" in plan.headline
    assert "MI300X" in plan.headline
    assert "192 GiB" in plan.headline


def test_each_named_machine_has_one_option_as_written_even_where_it_does_not_fit():
    names = ["8xh100", "t4", "H100", "h100", "2x8xh100"]
    every = dryfit.plan(mlp_job(layers=40, width=8192), on=names).options
    options = tuple(each for each in every if not each.changes)
    assert options == every[: len(names)]
    assert len({each.id for each in every}) == len(every)
    assert [each.id for each in options] == ["8xh100-sxm", "t4", "h100-sxm", "h100-sxm#2", "2x8xh100-sxm"]
    eight, t4, one, _, sixteen = options
    assert (t4.fits, one.fits) == (False, True)
    assert t4.step_seconds > one.step_seconds == pytest.approx(eight.step_seconds)
    assert [eight.usd, sixteen.usd] == pytest.approx([8 * one.usd, 16 * one.usd])


def test_fitting_needs_a_margin_on_the_gpu_and_in_ram():
    (machine,) = resolve("l4")
    small = predicted(mlp_job(), "l4")
    assert shortfall(replace(small, needed_bytes=0.96 * machine.gpu.memory_bytes), machine) is None
    assert "3% must stay free" in shortfall(replace(small, needed_bytes=0.98 * machine.gpu.memory_bytes), machine)
    assert "of RAM" in shortfall(replace(small, host_bytes=0.95 * machine.ram_bytes), machine)


@pytest.mark.parametrize(("basis", "length"), [("seen", 300), ("scanned", None), ("declared", None)])
def test_an_unbounded_batch_limits_what_fits_means(basis, length):
    result = dryfit.plan(mlp_job(longest_batch=LongestBatch(300, basis)), on="l4")
    assert result.pick.fits_up_to_length == length
    assert ("only up to length 300" in repr(result)) == bool(length)


@pytest.mark.parametrize(
    ("keywords", "steps", "trials"),
    [
        ({}, 100, 1),
        ({"steps": "1k"}, 1000, 1),
        ({"epochs": 2.5}, 50, 1),
        ({"tokens": "1M", "trials": 3}, 2000, 3),
    ],
)
def test_total_time_scales_steps_and_evaluation_but_not_start_up(keywords, steps, trials):
    trace = Trace()
    square = trace.tensor(4096, 4096)
    for activity, repeats in (("step", 100), ("evaluation", 30)):
        trace.mm(square, square)
        trace.end_span(activity, repeats)
    workload = workload_of(trace.graph(), length=Length(100, "job", "", steps_per_epoch=20, tokens_per_step=500))
    parts = predicted(workload, "l4")
    one_trial = steps * parts.step_seconds + steps / 100 * parts.evaluation_seconds + parts.once_seconds
    option = dryfit.plan(workload, on="l4", **keywords).options[0]
    assert option.total_seconds == pytest.approx(trials * one_trial)
    assert option.usd == pytest.approx(option.total_seconds / 3600 * option.hardware.usd_per_hour)


@pytest.mark.parametrize("covers", ["epoch", "step"])
def test_an_unknown_length_gives_no_totals_and_says_so(covers):
    result = dryfit.plan(mlp_job(covers=covers), on="l4", budget=5)
    assert (result.pick.total_seconds, result.pick.usd) == (None, None)
    assert f"figures are per {covers}" in " ".join(repr(result).split())
    assert "--budget cannot apply" in result.plan.notes[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epochs": 3}, "steps in an epoch"),
        ({"tokens": 9}, "tokens in a step"),
        ({"steps": 1, "epochs": 1}, "once"),
    ],
)
def test_a_length_that_cannot_be_applied_is_an_error(keywords, message):
    with pytest.raises(dryfit.DryfitError, match=message):
        dryfit.plan(mlp_job(covers="step"), on="l4", **keywords)


@pytest.mark.parametrize(("h100_days", "deadline_days"), [(1, 1), (60, 10), (1000, 60)])
def test_the_default_deadline_is_a_sixth_of_an_h100_s_time(h100_days, deadline_days):
    workload = mlp_job(**HEAVY)
    steps = round(h100_days * 86400 / predicted(workload, "h100").step_seconds)
    limits = dryfit.plan(workload, on="l4", steps=steps).plan.limits
    assert limits.deadline_seconds == pytest.approx(deadline_days * 86400, rel=1e-3)


def test_a_gpu_that_no_capture_covers_gets_no_figures():
    workload = mlp_job(capture={"validity": AMPERE_ON})
    plan = dryfit.plan(workload).plan
    assert not {"t4", "v100-sxm-16gb"} & {each.hardware.gpu for each in plan.options}
    assert any("t4" in note and "train.py:7 bf16" in note for note in plan.notes)
    result = dryfit.plan(workload, on="t4")
    (option,) = result.options
    assert (result.verdict, option.fits, option.step_seconds, option.usd) == (None, None, None, None)
    assert "train.py:7 bf16" in option.why_not


def test_a_cpu_prefers_its_own_capture_and_owns_up_to_a_stand_in():
    on_gpu, on_cpu = mlp_job(capture={"differs_without_gpu": True}), mlp_job(width=64, gpu=None)
    assert "ops recorded for a GPU" in dryfit.plan(on_gpu, on="epyc-9654").pick.caveats[0]
    both = replace(on_gpu, captures=on_gpu.captures + on_cpu.captures)
    assert dryfit.plan(both, on="epyc-9654").pick == dryfit.plan(on_cpu, on="epyc-9654").pick
    assert dryfit.plan(on_cpu, on="h100").options[0].fits is None


@pytest.mark.parametrize(("placement", "other_side"), [("cpu-only", "l4"), ("cuda-only", "epyc-9654")])
def test_moving_the_model_is_said_but_is_not_a_change(placement, other_side):
    result = dryfit.plan(mlp_job(capture={"placement": placement}), on=other_side)
    assert result.pick.changes == ()
    assert "assume that you move" in " ".join(repr(result).split("\n\n")[0].split())


def test_amd_and_tpu_options_say_what_the_script_must_change():
    trace = Trace()
    trace.op("bitsandbytes.dequantize_4bit", {"A": trace.tensor(4096)}, trace.tensor(4096))
    trace.end_span()
    h100, mi300x, mi250, tpu, *_ = dryfit.plan(
        workload_of(trace.graph()), on=["h100", "mi300x", "mi250", "tpu-v5e"]
    ).options
    assert h100.caveats == ()
    assert ["bitsandbytes" in each and "ROCm" in each for each in mi300x.caveats] == [True]
    assert "2 devices to torch" in mi250.caveats[0]
    assert ("PyTorch/XLA" in tpu.caveats[0], tpu.basis, tpu.usd) == (True, "data-sheet", None)


def test_a_tpu_is_a_candidate_only_when_named():
    workload = mlp_job(**HEAVY)
    assert not any("tpu" in (each.hardware.gpu or "") for each in dryfit.plan(workload).options)
    assert dryfit.plan(workload, on="tpu-v6e").verdict.option == "tpu-v6e"


def test_the_json_has_the_promised_keys_and_lists_unmodelled_ops():
    trace = Trace()
    trace.op("custom.scan", {"self": trace.tensor(99)}, trace.tensor(99))
    trace.end_span()
    workload = workload_of(trace.graph(), capture={"guesses": ("a.py:1 guessed",)})
    document = json.loads(dryfit.plan(workload, on="l4").to_json())
    assert (document["schema_version"], document["guesses"]) == (1, ["a.py:1 guessed"])
    assert document["unmodelled_ops"] == ["custom.scan"]
    assert list(document["verdict"]) == ["tier", "option", "reasons"]
    assert list(document["options"][0])[:14] == [
        *(
            "id",
            "machine",
            "layout",
            "changes",
            "fits",
            "step_seconds",
            "step_seconds_range",
            "total_seconds",
        ),
        *("usd", "peak_allocated_bytes", "peak_reserved_bytes", "host_bytes", "basis", "bottleneck"),
    ]
