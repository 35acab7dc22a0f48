"""The CPU's time model: real calls as torch makes them, and our recorded timings."""

import importlib
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch.nn import functional
from workloads import Trace, operand

from dryfit.calibrate.expectation import as_phase
from dryfit.calibrate.op_stream import OpStream
from dryfit.hardware import catalog
from dryfit.hardware.calibration import Calibration, CpuCalibration
from dryfit.predict.cpu import cpu_call_costs
from dryfit.predict.cpu_constants import cpu_constants
from dryfit.predict.cpu_footprint import footprint_of
from dryfit.predict.cpu_loops.loop import Code
from dryfit.predict.cpu_loops.rules import loops_of
from dryfit.records.graph import TO_DEVICE, Call

ZEN, XEON = catalog.cpu_named("epyc-9655"), catalog.cpu_named("xeon-8488c")


def calls_of(work):
    with OpStream(torch.device("cpu")) as stream:
        work()
    return [call for call in stream.calls if call.kind != "view"]


def each_seconds(calls, cpu=ZEN, cores=2, calibration=None):
    return np.sum(cpu_call_costs(as_phase(calls).graph, cpu, cores, calibration), axis=0)


def seconds(calls, *machine, **more):
    return each_seconds(calls, *machine, **more).sum()


def operations(call, code, one_thread=False):
    return sum(loop.operations for loop in loops_of(call, one_thread) if loop.code is code)


def product(rows, depth, columns, dtype="float32"):
    inputs = operand("self", (rows, depth), dtype), operand("mat2", (depth, columns), dtype)
    return Call("aten.mm", inputs, (operand("", (rows, columns), dtype),))


def negation(elements, name="aten.neg"):
    return Call(name, (operand("self", (elements,)),), (operand("", (elements,)),), kind="pointwise")


def convolution(image, weight, layout=torch.contiguous_format, **settings):
    image, weight = (torch.ones(shape).contiguous(memory_format=layout).requires_grad_() for shape in (image, weight))
    calls = calls_of(lambda: functional.conv2d(image, weight, **settings).sum().backward())
    return [call for call in calls if "convolution" in call.name]


def test_recorded_kernels_are_predicted(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "accuracy")
    errors = []
    for job in importlib.import_module("cpu_readings").read_timings():
        timed = [each for each in job.calls if each.seconds > 5e-5 and each.page_faults < 1]
        if timed and job.step_seconds > 5e-3:
            predicted = each_seconds([each.call for each in timed], catalog.cpu_named(job.cpu_name), job.threads)
            counts = np.array([each.count for each in timed])
            errors.append(abs(counts @ predicted / (counts @ [each.seconds for each in timed]) - 1))
    assert len(errors) > 50
    assert statistics.mean(errors) < 0.12


def test_every_code_has_one_constant():
    model = cpu_constants()
    names = [*model.peak_shares, *model.vector_seconds, *model.scalar_seconds, *model.setup_seconds]
    assert sorted(names) == sorted(code.name.lower() for code in Code)


@given(st.sampled_from(catalog.cpus()), st.integers(2, 96), *[st.integers(8, 4096)] * 3)
def test_no_product_beats_the_peak(cpu, cores, rows, depth, columns):
    peak = 1e9 * cores * cpu.all_core_ghz * cpu.flops_per_cycle["fp32"]
    assert 2 * rows * depth * columns / peak < seconds([product(rows, depth, columns)], cpu, cores) < 60


@given(st.sampled_from(catalog.cpus()), st.sampled_from([0.5, 1, 8, 96]), st.integers(20, 30))
def test_a_larger_sweep_takes_longer(cpu, cores, power):
    small, large = each_seconds([negation(1 << power), negation(2 << power)], cpu, cores)
    assert 0 < small < large


def test_work_below_a_grain_gains_nothing_from_cores():
    small, large = [negation(32_768)], [product(4096, 4096, 4096)]
    assert seconds(small, ZEN, 64) == pytest.approx(seconds(small, ZEN, 1), rel=0.05)
    assert seconds(large, ZEN, 16) < seconds(large, ZEN, 1) / 8


def test_random_numbers_are_drawn_by_one_thread():
    mask = torch.empty(1 << 20)
    draw = calls_of(lambda: mask.bernoulli_(0.9))
    assert seconds(draw, ZEN, 64) == pytest.approx(seconds(draw, ZEN, 1), rel=0.05)


def test_mkl_leaves_thin_products_to_one_amd_core():
    thin = [product(1, 4096, 4096)]
    assert seconds(thin, ZEN, 16) > 0.8 * seconds(thin, ZEN, 1)
    assert seconds(thin, XEON, 16) < 0.3 * seconds(thin, XEON, 1)


def test_a_tensor_too_large_for_the_heap_pays_for_its_pages():
    recycled, mapped, in_place = each_seconds(
        [negation((1 << 23) - 16), negation(1 << 23), negation(1 << 23, "aten.neg_")]
    )
    assert mapped > 3 * recycled > 3 * in_place


def test_only_a_heap_that_grows_far_is_given_back():
    def loose_share(tensors):
        trace = Trace()
        kept = [trace.tensor(1 << 20)]
        for _ in range(tensors):
            kept.append(trace.relu(kept[-1]))
        trace.end_span()
        return footprint_of(trace.graph()).loose_share

    assert loose_share(2) == 0 < loose_share(100) < loose_share(10) < 1


def test_strided_and_short_rows_run_scalar_code():
    square, pairs = torch.ones(64, 64), torch.ones(2048, 2)
    dense, transposed, short = calls_of(lambda: (square + square, square + square.t(), pairs + pairs[0]))
    assert [operations(call, Code.SCALAR) for call in (dense, transposed, short)] == [0, 4096, 4096]
    assert [operations(call, Code.ROW) for call in (dense, transposed, short)] == [1, 64, 2048]


def test_channels_last_spares_a_convolution_its_reorders():
    shapes = (2, 16, 8, 8), (16, 16, 3, 3)
    (first, _), (last, _) = convolution(*shapes), convolution(*shapes, torch.channels_last)
    assert operations(first, Code.IMAGE_REORDER) == 2 * 16 * (8 * 8 + 6 * 6)
    assert operations(last, Code.IMAGE_REORDER) == 0


@pytest.mark.parametrize(
    ("image", "weight", "threads"),
    [
        ((1, 8, 8, 8), (8, 8, 3, 3), 2),
        ((1, 8, 8, 8), (8, 8, 5, 5), 2),
        ((1, 8, 64, 64), (8, 8, 3, 3), 2),
        ((2, 8, 8, 8), (8, 8, 1, 1), 2),
        ((2, 8, 8, 8), (8, 8, 1, 1), 1),
        ((16, 8, 8, 8), (8, 8, 1, 1), 1),
    ],
)
def test_onednn_gets_the_convolutions_that_torch_gives_it(image, weight, threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        backend = torch._C._select_conv_backend(torch.ones(image), torch.ones(weight), *settings)
    finally:
        torch.set_num_threads(usual)
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    forward, _ = convolution(image, weight)
    assert bool(operations(forward, Code.ONEDNN_SETUP, threads == 1)) == (backend.name == "Mkldnn")


def test_the_gradient_of_a_wide_depthwise_filter_is_unrolled():
    (_, narrow), (_, wide) = (convolution((2, 16, 8, 8), (16, 1, side, side), groups=16) for side in (3, 5))
    assert operations(narrow, Code.SCALAR) == 0 < operations(wide, Code.SCALAR)


def test_a_gpu_s_calls_cost_what_their_cpu_forms_do():
    rows = torch.ones(1 << 18)
    composed = calls_of(lambda: functional.dropout(rows, 0.1))
    fused = Call("aten.native_dropout", (operand("input", rows.shape),), (operand("", rows.shape),))
    assert seconds([fused]) == pytest.approx(seconds(composed), rel=0.1)
    assert seconds([Call(TO_DEVICE, fused.inputs, fused.outputs)]) == 0


def test_attention_with_dropout_is_not_fused():
    inputs = tuple(operand(name, (8, 8, 512, 64)) for name in ("query", "key", "value"))
    plain = Call("aten._scaled_dot_product_efficient_attention", inputs, inputs[:1], {"dropout_p": 0.0})
    dropping = replace(plain, attributes={"dropout_p": 0.1})
    assert operations(plain, Code.BLAS) == operations(dropping, Code.BLAS) == 4 * 64 * 512 * 512 * 64
    assert seconds([dropping]) > 3 * seconds([plain])


def test_cudnn_s_stack_is_a_layer_of_onednn_for_each_of_its_own():
    sequence, settings = (operand("input", (20, 8, 64)),), {"mode": 2, "hidden_size": 64}
    layer = Call("aten.mkldnn_rnn_layer", sequence, sequence, settings)
    settings = settings | {"num_layers": 3, "bidirectional": False, "batch_first": False}
    stack = Call("aten._cudnn_rnn", sequence, sequence, settings)
    assert operations(stack, Code.RECURRENT) == 3 * operations(layer, Code.RECURRENT) == 3 * 2 * 160 * 256 * 128


def test_bf16_is_quick_only_with_instructions_for_it():
    def speedup(name):
        full, half = each_seconds(
            [product(2048, 2048, 2048, each) for each in ("float32", "bfloat16")], catalog.cpu_named(name)
        )
        return full / half

    assert speedup("xeon-8488c") > 2 and 0.2 < speedup("xeon-8358") < 1 and speedup("epyc-7763") < 0.1


def test_an_unknown_or_malformed_call_costs_its_bytes():
    known = negation(1 << 22)
    unknown, malformed = (replace(known, name=name, kind="kernel") for name in ("mine.thing", "aten.mm"))
    assert each_seconds([unknown, malformed]) == pytest.approx([seconds([known])] * 2, rel=0.5)


def test_a_calibration_speeds_only_what_it_measured():
    calls = [product(2048, 2048, 2048), negation(1 << 20)]
    ratios = each_seconds(calls) / each_seconds(calls, calibration=Calibration(cpu=CpuCalibration(matrix=2)))
    assert ratios == pytest.approx([2, 1], rel=0.05)
