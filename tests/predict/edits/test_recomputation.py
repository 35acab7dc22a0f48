"""Recomputation and compiling, against dry runs of scripts that really have those edits."""

import functools
from collections import Counter
from pathlib import Path

import pytest
from dry_runs import Seen, dry_run, write_script
from edited import assert_close, figures
from hypothesis import given
from msgspec.structs import replace
from networks import assert_sound, names, network, networks
from workloads import mlp_job, workload_of

from dryfit.hardware.resolve import resolve
from dryfit.predict.blocks import blocks_of, family
from dryfit.predict.edits.batch import micro_batches
from dryfit.predict.edits.compiling import compiled
from dryfit.predict.edits.precision import mixed_precision
from dryfit.predict.edits.recomputation import recomputed
from dryfit.predict.fusion import as_compiled
from dryfit.predict.widening import as_on_a_cpu
from dryfit.records.graph import FUSED, Checkpointable, Scope, Sites

H100 = resolve("h100")[0]
JOBS = [("gpt",), ("gpt2",), ("bert", "bfloat16"), ("llama", "bfloat16"), ("lora", "bfloat16"), ("resnet",), ("vit",)]


@functools.cache
def seen(*words):
    return dry_run(Path(__file__).with_name("block_jobs.py"), *words)


def uncompiled(run):
    """A compiled script records the eager ops, so one dry run shows both."""
    graph = replace(run.graph, scopes=tuple(replace(scope, compiled=False) for scope in run.graph.scopes))
    return Seen(replace(run.capture, phases=(replace(run.phase, graph=graph),)))


@pytest.mark.parametrize("job", JOBS, ids="-".join)
def test_recomputing_matches_the_edited_script(job):
    edit = recomputed(seen(*job).phase)
    assert_sound(edit.phase)
    # With LoRA, Transformers also makes the embeddings want gradients, which adds part of a block's backward pass.
    time = 0.08 if "lora" in job else 0.03
    assert_close(edit.phase, uncompiled(seen(*job, "recompute", "compile")), seen(*job), time=time)
    assert edit.change.changes_numerics == ("resnet" in job)


@pytest.mark.parametrize("job", JOBS, ids="-".join)
def test_compiling_matches_the_edited_script(job):
    real, edit = seen(*job, "recompute", "compile"), compiled(recomputed(seen(*job).phase).phase)
    assert_sound(as_compiled(replace(real.capture, phases=(edit.phase,)), H100).phases[0])
    assert_close(edit.phase, real, uncompiled(real), time=0.08 if "lora" in job else 0.03)
    assert compiled(real.phase) is None
    assert recomputed(real.phase) is None


def test_the_edits_compose_with_mixed_precision_and_micro_batches():
    phase = mixed_precision(seen("gpt").phase, "bfloat16").phase
    phase = micro_batches(recomputed(phase).phase, 2).phase
    real = seen("gpt", "bfloat16", "recompute", "halves", "compile")
    assert_close(phase, uncompiled(real), seen("gpt"))
    assert_close(compiled(phase).phase, real, uncompiled(real))


def test_a_compiled_job_with_autocast_runs_on_a_cpu_as_it_would_in_fp32():
    def moved(*words):
        capture = uncompiled(seen("gpt", *words)).capture
        capture = as_on_a_cpu(replace(capture, phases=(compiled(capture.phases[0]).phase,)))
        result = Seen(as_compiled(capture, resolve("aws:c7i.2xlarge")[0]))
        calls = [(call, n) for call, scope, n in result.ops("step") if call.name == FUSED and scope.role == "forward"]
        return sum(n * each.distinct_bytes for call, n in calls for each in call.inputs + call.outputs)

    assert moved("bfloat16", "recompute", "halves", "compile") == pytest.approx(moved("recompute", "compile"), rel=0.1)


def test_the_last_product_of_a_block_is_not_run_again():
    graph = recomputed(seen("llama", "bfloat16").phase).phase.graph
    products = {(scope.role, scope.module.split(".")[-1]) for call, scope, _ in _ops(graph) if call.name == "aten.mm"}
    assert {("recompute", "up_proj"), ("forward", "down_proj")} <= products
    assert ("recompute", "down_proj") not in products


def _ops(graph):
    return Seen(workload_of(graph).captures[0]).ops()


def test_transformers_builds_a_mask_when_it_is_compiled():
    eager = seen("llama", "bfloat16")
    result = Seen(as_compiled(replace(eager.capture, phases=(compiled(eager.phase).phase,)), H100))
    assert eager.counts()["_scaled_dot_product_flash_attention"] > 0 < eager.counts()["dryfit.to_host"]
    assert result.counts()["_scaled_dot_product_flash_attention"] == 0 == result.counts()["dryfit.to_host"]
    shapes = {each.name: each.shape for each in result.calls("_scaled_dot_product_efficient_attention")[-1].inputs}
    assert (shapes["key"], shapes["attn_bias"]) == (shapes["query"], (16, 1, 512, 512))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (("gpt",), "call each of blocks.* through torch.utils.checkpoint.checkpoint("),
        (("resnet",), "batch norm then updates twice"),
        (("bert", "bfloat16"), "recompute bert.encoder.layer.*: call model.gradient_checkpointing_enable()"),
        (("lora", "bfloat16"), "gradient_checkpointing_enable()"),
    ],
)
def test_the_change_names_the_blocks_and_the_edit(job, words):
    assert words in recomputed(seen(*job).phase).change.edit


def test_the_trainer_gets_its_own_settings():
    phase = network(["tanh"], blocks=2).captures[0].phases[0]
    sites = Sites("trainer", settings="train.py:7", checkpointable=Checkpointable())
    phase = replace(phase, graph=replace(phase.graph, sites=sites))
    assert recomputed(phase).change.edit.endswith("gradient_checkpointing=True to TrainingArguments (train.py:7)")
    assert compiled(phase).change.edit.endswith("torch_compile=True to TrainingArguments (train.py:7)")


def test_a_gradient_penalty_cannot_be_compiled(tmp_path):
    source = """
        critic = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()
        x = torch.randn(4, 8, device="cuda", requires_grad=True)
        torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0].square().sum().backward()
    """
    assert compiled(dry_run(write_script(tmp_path, source)).phase) is None


def test_nothing_is_offered_without_blocks_or_training():
    (plain,), (blocks,) = mlp_job().captures[0].phases, network(["tanh"], blocks=2).captures[0].phases
    assert recomputed(plain) is None
    assert compiled(plain) is None
    assert recomputed(replace(blocks, trains=False)) is None


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ("layer1.0.conv layer1.1.conv layer2.0.conv layer2.1.conv fc", "Net.layer*.*"),
        ("stages.0.blocks.0.fc stages.0.blocks.1.fc stages.1.down stages.1.blocks.0.fc", "Net.stages.*.blocks.*"),
        ("block.0.layer.0.attn block.0.layer.1.mlp block.1.layer.0.attn block.1.layer.1.mlp", "Net.block.*"),
        ("0 1 2 3", None),
    ],
)
def test_blocks_are_found_inside_stages(modules, expected):
    graph = mlp_job().captures[0].phases[0].graph
    scopes = (*graph.scopes, *(Scope("forward", f"Net.{path}") for path in modules.split()))
    assert set(map(family, blocks_of(replace(graph, scopes=scopes)).paths)) == {expected} - {None}


@given(networks)
def test_any_recomputed_network_is_sound_and_only_adds_forward_ops(workload):
    (capture,) = workload.captures
    eager = capture.phases[0]
    if edit := recomputed(eager):
        assert_sound(edit.phase)
        graph = edit.phase.graph
        for role in ("forward", "backward"):
            assert [name for name in names(graph, role) if name != "aten.detach"] == names(eager.graph, role)
        assert Counter(names(graph, "recompute")) <= Counter(names(graph, "forward"))
        both = replace(capture, phases=(compiled(edit.phase).phase,))
        assert_sound(as_compiled(both, H100).phases[0])


def test_a_deep_network_keeps_one_tensor_for_each_block():
    (capture,) = network(["gate", "tanh", "softmax", "product"], blocks=16, rows=1 << 16).captures
    tensor_bytes = (1 << 16) * 256 * 4
    assert figures(capture).peak_allocated_bytes > 16 * 5 * tensor_bytes
    assert figures(capture, recomputed(capture.phases[0]).phase).peak_allocated_bytes < (16 + 10) * tensor_bytes
