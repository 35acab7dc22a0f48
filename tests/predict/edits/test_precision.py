import pytest
from dry_runs import Seen, dry_run, write_script
from edited import assert_close, dead_uses, figures, job
from msgspec.structs import replace
from workloads import mlp_job

from dryfit.errors import DryfitError
from dryfit.predict.edits.precision import mixed_precision, tf32
from dryfit.predict.edits.precision_rules import POLICIES, Policy
from dryfit.records.graph import TO_HOST


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("gpt", "bfloat16"),
        ("manual-gpt", "float16"),
        ("lstm", "float16"),
        ("lora", "bfloat16"),
        ("assorted", "bfloat16"),
    ],
)
def test_it_predicts_the_edited_script(model, dtype):
    edit = mixed_precision(job(model).phase, dtype)
    assert_close(edit.phase, job(model, dtype), job(model))
    assert not dead_uses(edit.phase.graph)
    assert edit.change.changes_numerics
    assert mixed_precision(edit.phase, dtype) is None is mixed_precision(job(model, dtype).phase, dtype)


@pytest.mark.parametrize(("model", "dtype"), [("gpt", "bfloat16"), ("manual-gpt", "float16")])
@pytest.mark.parametrize("name", ["_to_copy", "_scaled_dot_product_flash_attention_backward", TO_HOST])
def test_it_has_the_same_casts_attention_and_syncs(model, dtype, name):
    real = job(model, dtype)
    predicted = Seen(replace(real.capture, phases=(mixed_precision(job(model).phase, dtype).phase,)))
    assert predicted.counts("step")[name] == pytest.approx(real.counts("step")[name], rel=0.01)


def test_flash_attention_has_the_arguments_that_its_cost_is_read_from():
    def arguments(graph):
        calls = (call for call in graph.calls if "flash_attention" in call.name)
        return {(call.name, call.inputs[:5]) for call in calls}

    assert arguments(mixed_precision(job("gpt").phase, "bfloat16").phase.graph) == arguments(
        job("gpt", "bfloat16").graph
    )


def test_the_words_give_the_lines():
    sites = job("lstm").graph.sites
    half, brain = (mixed_precision(job("lstm").phase, dtype).change.edit for dtype in ("float16", "bfloat16"))
    assert sites.model in brain and "torch.bfloat16" in brain and "GradScaler" not in brain
    assert f"GradScaler ({sites.backward})" in half


def test_inference_needs_no_scaler_and_holds_the_cast_weights(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(6))).cuda()
        for _ in range(100):
            with torch.no_grad(), torch.autocast("cuda", enabled="half" in sys.argv):
                model(torch.zeros(2048, 4096, device="cuda")).softmax(1)
        """,
    )
    plain = dry_run(script)
    edit = mixed_precision(plain.phase, "float16")
    assert_close(edit.phase, dry_run(script, "half"), plain)
    assert "GradScaler" not in edit.change.edit


def test_the_lists_agree_with_torch():
    import torch

    from dryfit.capture.pytorch.autocast import cuda_lists

    lists = cuda_lists()
    for name, policy in (("LOWER_PRECISION_FP", Policy.LOWER), ("FP32", Policy.FLOAT32)):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        recorded = [each for each in lists[name] if not each.has_kernel_for_dispatch_key(composite)]
        assert len(recorded) > 10
        assert {each: POLICIES.get(f"aten.{each._opname}") for each in recorded} == dict.fromkeys(recorded, policy)


def test_tf32_speeds_up_products_once():
    seen = job("gpt")
    edit = tf32(seen.phase)
    assert figures(seen.capture, edit.phase).step_seconds < 0.7 * figures(seen.capture).step_seconds
    assert edit.change.changes_numerics
    assert tf32(edit.phase) is None is tf32(job("gpt", "bfloat16").phase)


def test_only_half_types_are_taken():
    with pytest.raises(DryfitError, match="float64"):
        mixed_precision(mlp_job().captures[0].phases[0], "float64")
