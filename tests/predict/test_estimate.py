import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from workloads import Trace, loader, mlp_job, workload_of

from dryfit.hardware.catalog import gpus, instances
from dryfit.hardware.resolve import resolve
from dryfit.predict.estimate import estimate, unmodelled_ops
from dryfit.records.graph import Scope

CPU = "aws:c7i.4xlarge"


def on(workload, machine):
    return estimate(workload, workload.captures[0], resolve(machine)[0] if isinstance(machine, str) else machine)


def step_of(build, scope=None, **fields):
    trace = Trace()
    trace.scope = scope or trace.scope
    build(trace)
    trace.end_span()
    return workload_of(trace.graph(), **fields)


def square_product(side, dtype="float32", **fields):
    return step_of(lambda t: t.mm(t.tensor(side, side, dtype=dtype), t.tensor(side, side, dtype=dtype)), **fields)


@given(st.sampled_from(gpus()), st.tuples(*[st.integers(1, 20_000)] * 3), st.sampled_from(["fp32", "fp16"]))
def test_no_product_beats_the_data_sheet(gpu, sizes, precision):
    rows, columns, depth = sizes
    dtype = precision.replace("fp", "float")
    job = step_of(lambda t: t.mm(t.tensor(rows, depth, dtype=dtype), t.tensor(depth, columns, dtype=dtype)))
    rates = (gpu.tflops.get(name) for name in (f"{precision}_matrix", precision, "bf16", "fp32"))
    # GeForce cards boost past the clock on their data sheet.
    peak_tflops = next(filter(None, rates)) * (1.15 if "GeForce" in gpu.name else 1)
    assert on(job, gpu.id).step_seconds > 2 * rows * columns * depth / (peak_tflops * 1e12)


@given(st.sampled_from(instances()), st.integers(1, 2048), st.integers(0, 40), st.floats(0, 1))
def test_every_instance_gets_a_coherent_estimate(machine, batch, workers, cpu_seconds):
    result = on(mlp_job(batch=batch, loader=loader(cpu_seconds=cpu_seconds, workers=workers)), machine)
    low, high = result.step_seconds_range
    assert 0 < low < result.step_seconds < high < math.inf
    assert 0 <= result.feeding.idle_fraction < 1
    assert result.peak_allocated_bytes <= result.peak_reserved_bytes < result.needed_bytes


def test_the_bottleneck_follows_the_size_and_kind_of_the_work():
    assert on(square_product(8192), "h100").bottleneck == "compute"
    assert on(step_of(lambda t: t.relu(t.tensor(1 << 28))), "h100").bottleneck == "memory-bandwidth"
    assert on(mlp_job(width=16, batch=4, layers=20), "h100").bottleneck == "launch"


def test_tf32_helps_only_when_allowed_and_present():
    plain, allowed = square_product(8192), square_product(8192, tf32_matmul=True)
    assert on(allowed, "a100-sxm-80gb").step_seconds < on(plain, "a100-sxm-80gb").step_seconds / 4
    assert on(allowed, "t4").step_seconds == on(plain, "t4").step_seconds


def test_bf16_without_units_runs_at_the_fp32_rate_and_says_so():
    fp32, bf16, fp16 = (on(square_product(8192, dtype), "t4") for dtype in ("float32", "bfloat16", "float16"))
    assert bf16.step_seconds == pytest.approx(fp32.step_seconds, rel=0.02)
    assert fp16.step_seconds < fp32.step_seconds / 3
    assert "no bf16 units" in bf16.notes[0]
    assert not fp16.notes


def attention(kernel):
    def build(trace):
        heads = trace.tensor(8, 16, 2048, 64, dtype="float16")
        operands = {"query": heads, "key": heads, "value": heads}
        trace.op(f"aten._scaled_dot_product_{kernel}_attention", operands, trace.tensor(*heads.shape))

    return step_of(build)


def test_flash_attention_falls_back_before_ampere_and_on_a_cpu():
    flash, efficient = attention("flash"), attention("efficient")
    assert on(flash, "a10").step_seconds < on(efficient, "a10").step_seconds
    for machine in ("t4", CPU):
        assert on(flash, machine).step_seconds == on(efficient, machine).step_seconds
    assert "no flash attention" in on(flash, "t4").notes[0]


def test_cores_speed_up_large_ops_only():
    few = resolve(CPU)[0]
    many = replace(few, cores=4 * few.cores, vcpus=4 * few.vcpus)
    assert 2 < on(square_product(4096), few).step_seconds / on(square_product(4096), many).step_seconds < 4
    assert on(square_product(16), few).step_seconds == pytest.approx(on(square_product(16), many).step_seconds, 0.01)


def test_transfers_cost_a_cpu_no_more_for_being_large():
    small, large = (step_of(lambda t, size=size: t.to_device(size)) for size in (1, 1 << 28))
    assert on(large, CPU).step_seconds == on(small, CPU).step_seconds


def test_ops_left_on_the_host_run_at_its_speed():
    job = square_product(4096, scope=Scope("forward", on_host=True))
    machine = resolve("h100")[0]
    assert on(job, machine).step_seconds == pytest.approx(on(job, replace(machine, gpu=None)).step_seconds)


def chain(length, *, keep=False):
    def build(trace):
        value = trace.op("aten.zeros", {}, trace.tensor(1 << 28))
        trace.mm(trace.tensor(8, 8), trace.tensor(8, 8))
        for _ in range(length):
            spent, value = value, trace.relu(value)
            if not keep:
                trace.free(spent)
        trace.mm(trace.tensor(8, 8), trace.tensor(8, 8))

    return build


def test_repeats_weigh_each_span_within_its_activity():
    trace = Trace()
    for activity, repeats in [("once", 1), ("step", 400), ("step", 12.5), ("evaluation", 30)]:
        trace.mm(trace.tensor(4096, 4096), trace.tensor(4096, 4096))
        trace.end_span(activity, repeats)
    result, one = on(workload_of(trace.graph(), steps=100), "l4"), on(square_product(4096), "l4")
    assert result.step_seconds == pytest.approx(4.125 * one.step_seconds)
    assert result.evaluation_seconds == pytest.approx(30 * one.step_seconds)
    assert result.once_seconds == pytest.approx(one.once_seconds + one.step_seconds)


def test_phases_add_their_time_and_share_their_memory():
    small, large = mlp_job(width=512), mlp_job(width=2048)
    capture = replace(small.captures[0], phases=small.captures[0].phases + large.captures[0].phases)
    both = on(replace(small, captures=(capture,)), "l4")
    assert both.step_seconds == pytest.approx((on(small, "l4").step_seconds + on(large, "l4").step_seconds) / 2)
    assert both.needed_bytes == on(large, "l4").needed_bytes


def test_an_unknown_op_is_listed_and_costs_its_bytes():
    def copying(name):
        return step_of(lambda t: t.op(name, {"self": t.tensor(1 << 28)}, t.tensor(1 << 28)))

    unknown, known = copying("mylib.mystery"), copying("aten.clone")
    assert unmodelled_ops(unknown.captures[0]) == ("mylib.mystery",)
    assert unmodelled_ops(known.captures[0]) == ()
    assert on(unknown, "h100").step_seconds == on(known, "h100").step_seconds


@pytest.mark.parametrize("machine", ["h100", CPU])
def test_an_empty_graph_takes_no_time(machine):
    assert on(workload_of(Trace().graph(), steps=0), machine).step_seconds == 0
