"""Graphs at other batch sizes, held against real dry runs of the script at those sizes."""

from functools import cache
from pathlib import Path

import pytest
from dry_runs import H100, dry_run
from edited import assert_close, figures
from msgspec.structs import replace

from dryfit.hardware.resolve import resolve
from dryfit.predict.capacity import largest_batch
from dryfit.predict.edits.batch import batch_size, micro_batches, with_batch
from dryfit.predict.fusion import as_compiled
from dryfit.predict.memory import peaks
from dryfit.records.graph import TO_DEVICE

GIB = 1 << 30


@cache
def seen(model, batch, accumulation=1, gpu=H100):
    if model == "llama":
        pytest.importorskip("transformers")
    return dry_run(Path(__file__).with_name("batch_jobs.py"), model, batch, accumulation, gpu=gpu)


def large_kernels(graph):
    """Of one pass, with their shapes and strides. Adding up gradients is left out."""
    calls = (graph.calls[op.call] for op in graph.ops if graph.scopes[op.scope].module)
    return {
        (call.name, call.inputs, call.outputs)
        for call in calls
        if call.kind != "view"
        and call.inputs
        and call.name != TO_DEVICE
        and any("float" in each.dtype for each in call.outputs)
    }


@pytest.mark.parametrize(
    ("model", "batch", "accumulation"),
    [("convnet", 64, 1), ("gpt", 64, 1), ("llama", 16, 1), ("lstm", 64, 1), ("gpt", 16, 4)],
)
def test_micro_batches_predict_the_script_that_accumulates(model, batch, accumulation):
    written, edited = seen(model, batch, accumulation), seen(model, batch // 4, accumulation * 4)
    edit = micro_batches(written.phase, 4)
    assert_close(edit.phase, edited, written, time=0.02, memory=0.005)
    assert large_kernels(edit.phase.graph) == large_kernels(edited.graph)
    assert edit.phase.length.samples_per_step == written.length.samples_per_step
    assert batch_size(edit.phase) == batch // 4


@pytest.mark.parametrize("model", ["convnet", "gpt", "lstm"])
def test_a_batch_can_grow(model):
    assert large_kernels(with_batch(seen(model, 16, 4).phase, 64).graph) == large_kernels(seen(model, 64).graph)


@pytest.mark.parametrize("model", ["convnet", "lstm"])
def test_a_cpu_s_kernels_are_followed_too(model):
    smaller = with_batch(seen(model, 64, gpu=None).phase, 16)
    assert large_kernels(smaller.graph) == large_kernels(seen(model, 16, gpu=None).graph)


def test_splitting_twice_is_splitting_once():
    written = seen("gpt", 64)
    twice = micro_batches(micro_batches(written.phase, 2).phase, 2).phase
    assert figures(written.capture, twice) == pytest.approx(figures(seen("gpt", 16, 4).capture), rel=0.02)


@pytest.mark.parametrize(
    ("model", "reason"), [("convnet", "batch norm"), ("contrastive", "meet fewer"), ("dropping", "dropout")]
)
def test_it_says_why_numerics_change(model, reason):
    change = micro_batches(seen(model, 64).phase, 2).change
    assert change.changes_numerics
    assert reason in change.edit


def test_numerics_stay_where_samples_are_independent():
    change = micro_batches(seen("gpt", 64).phase, 2).change
    assert not change.changes_numerics
    assert "batches of 32" in change.edit


def test_a_matrix_of_every_pair_grows_with_the_square():
    graph = with_batch(seen("contrastive", 64).phase, 10).graph
    assert {call.outputs[0].shape for call in graph.calls if call.name == "aten.mm"} == {(10, 10), (10, 64), (64, 64)}
    assert {buffer.size_bytes for buffer in graph.buffers if buffer.kind == "weight" and buffer.size_bytes} == {
        256,
        16384,
    }
    assert 10 * 10 * 4 in {buffer.size_bytes for buffer in graph.buffers}


def test_a_dataset_on_the_device_keeps_its_size_and_evaluation_its_batch():
    written = seen("resident", 64)
    graph = micro_batches(written.phase, 4).phase.graph
    assert max(buffer.size_bytes for buffer in graph.buffers) == 6400 * 64 * 4
    rows = {
        (graph.scopes[op.scope].role, graph.calls[op.call].outputs[0].shape[0])
        for op in graph.ops
        if graph.calls[op.call].name == "aten.addmm"
    }
    assert rows == {("forward", 16), ("evaluation", 128)}


def test_chunks_of_a_fixed_size_are_never_counted_too_small():
    written, edited = seen("chunked", 64), seen("chunked", 16, 4)
    real, predicted = figures(edited.capture), figures(edited.capture, micro_batches(written.phase, 4).phase)
    assert real.peak_allocated_bytes <= predicted.peak_allocated_bytes < figures(written.capture).peak_allocated_bytes
    assert predicted.step_seconds == pytest.approx(real.step_seconds, rel=0.25)


def test_what_cannot_be_split_is_not():
    assert micro_batches(seen("gpt", 64).phase, 3) is None
    assert micro_batches(seen("gpt", 64).phase, 1) is None
    assert micro_batches(replace(seen("gpt", 64).phase, trains=False), 2) is None
    assert micro_batches(seen("one_by_one", 4).phase, 2) is None
    assert largest_batch(seen("one_by_one", 4).capture, resolve("l4")[0], GIB) is None


@pytest.mark.parametrize("name", ["l4", "mi250", "tpu-v5e", "aws:c7i.4xlarge"])
@pytest.mark.parametrize("usable_gib", [2.5, 4, 12])
def test_the_largest_batch_fits_and_one_a_tenth_larger_does_not(name, usable_gib):
    capture, (machine,), usable_bytes = seen("llama", 16).capture, resolve(name), usable_gib * GIB

    def needed_bytes(samples):
        resized = replace(capture, phases=(with_batch(capture.phases[0], samples),))
        return peaks(as_compiled(resized, machine), machine, None, usable_bytes).needed_bytes

    samples = largest_batch(capture, machine, usable_bytes)
    assert not samples or needed_bytes(samples) <= usable_bytes
    assert needed_bytes(int(1.1 * samples) + 1) > usable_bytes


def test_the_script_really_fits_at_its_largest_batch():
    (machine,), usable_bytes = resolve("l4"), 2 * GIB
    samples = largest_batch(seen("gpt", 64).capture, machine, usable_bytes)
    assert (
        0.9 * usable_bytes
        < peaks(seen("gpt", samples).capture, machine, None, usable_bytes).needed_bytes
        <= usable_bytes
    )
    assert largest_batch(seen("gpt", 64).capture, machine, GIB // 2) == 0
