import pytest
from workloads import Trace, mlp_job, workload_of

from dryfit.hardware.resolve import resolve
from dryfit.predict.estimate import estimate

DIFFERS = {"differs_without_gpu": True}


def on(name, workload):
    return estimate(workload, workload.captures[0], resolve(name)[0])


def linear_layer(autocast_dtype=None):
    trace = Trace()
    weight, batch = trace.tensor(4096, 4096, kind="weight"), trace.tensor(512, 4096, dtype=autocast_dtype or "float32")
    if autocast_dtype:
        weight = trace.op("aten._to_copy", {"self": weight}, trace.tensor(4096, 4096, dtype=autocast_dtype))
    trace.mm(batch, weight)
    trace.end_span()
    return workload_of(trace.graph(), capture=DIFFERS)


@pytest.mark.parametrize("cpu", ["epyc-9654", "xeon-8488c"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_for_a_gpu_is_fp32_on_a_cpu(cpu, dtype):
    mixed, plain = on(cpu, linear_layer(dtype)), on(cpu, linear_layer())
    assert mixed.step_seconds == pytest.approx(plain.step_seconds, rel=0.01)
    assert mixed.peak_allocated_bytes == plain.peak_allocated_bytes
    assert "fp32" in mixed.notes[0]


def test_bf16_weights_stay_so():
    kept, plain = (on("xeon-8488c", mlp_job(dtype="bfloat16", capture=fields)) for fields in (DIFFERS, {}))
    assert kept == plain


def test_fp16_that_a_cpu_really_runs_crawls_without_instructions_for_it():
    half, full = (
        on("c7a.16xlarge", mlp_job(dtype=dtype, width=16_384, batch=16_384, gpu=None))
        for dtype in ("float16", "float32")
    )
    assert 20 < half.step_seconds / full.step_seconds < 40
    assert "no fp16 units" in half.notes[0]
