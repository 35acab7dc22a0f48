"""What the GPU model must get right whatever its constants are fitted to."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from workloads import loader, mlp_job, operand

from dryfit.hardware.calibration import Calibration, GpuCalibration
from dryfit.hardware.catalog import gpu_named, gpus
from dryfit.hardware.resolve import resolve
from dryfit.predict.estimate import estimate
from dryfit.predict.gpu.costs import gpu_costs
from dryfit.predict.gpu.doubt import doubts, kinds_of
from dryfit.predict.gpu.model import gpu_model
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.table import tabulate
from dryfit.records.graph import Call

H100, A100, L40S = map(gpu_named, ("h100", "a100-sxm-80gb", "l40s"))


def seconds(call, gpu=H100, **flags):
    return float(gpu_costs(tabulate([call]), gpu, gpu_model(), **flags).seconds.sum())


def product(rows, columns, depth, dtype="bfloat16"):
    inputs = operand("self", (rows, depth), dtype), operand("mat2", (depth, columns), dtype)
    return Call("aten.mm", inputs, (operand("", (rows, columns), dtype),))


def attention(kind, length=4096, suffix="", **attributes):
    inputs = tuple(operand(name, (4, 32, length, 128), "bfloat16") for name in ("query", "key", "value"))
    return Call(f"aten._scaled_dot_product_{kind}_attention{suffix}", inputs, inputs[:1], attributes)


def convolution(channels_last):
    def image(name, *shape):
        plain = operand(name, shape, "float16")
        return (
            replace(plain, strides=(math.prod(shape[1:]), 1, shape[3] * shape[1], shape[1])) if channels_last else plain
        )

    inputs = image("input", 256, 64, 56, 56), image("weight", 64, 64, 3, 3)
    return Call("aten.convolution", inputs, (image("", 256, 64, 56, 56),), {"stride": [1, 1], "groups": 1})


def on(job, name, **changes):
    return estimate(job, job.captures[0], replace(resolve(name)[0], **changes))


def test_every_routine_has_its_constants():
    assert set(gpu_model().routines) == {routine.name.lower() for routine in Routine}


def test_fitted_cards_are_in_the_catalog():
    assert set(gpu_model().devices) <= {gpu.id for gpu in gpus()}


@given(st.sampled_from(gpus()), st.tuples(*[st.integers(1, 30_000)] * 3), st.sampled_from(["float32", "float16"]))
def test_four_times_the_rows_never_take_less_time(gpu, sizes, dtype):
    rows, columns, depth = sizes
    few, many = (seconds(product(count, columns, depth, dtype), gpu) for count in (rows, 4 * rows))
    assert 0 < few <= many * 1.001 < math.inf


def test_an_odd_vocabulary_costs_far_more_than_a_padded_one():
    assert seconds(product(8192, 50_257, 768)) > 2 * seconds(product(8192, 50_304, 768))


def test_one_row_past_a_tile_costs_more_than_its_share():
    full, over = (seconds(product(rows, 108 * 256, 8192), A100) for rows in (256, 257))
    assert over > 1.15 * full


def test_fewer_watts_slow_products_but_not_copies():
    capped = replace(H100, watts=350)
    copy = Call("aten.clone", (operand("self", (1 << 28,)),), (operand("", (1 << 28,)),))
    assert seconds(product(8192, 8192, 8192), capped) > 1.3 * seconds(product(8192, 8192, 8192))
    assert seconds(copy, capped) == pytest.approx(seconds(copy), 0.01)


def test_weights_that_would_fit_in_l2_are_still_read_from_memory():
    weight_bytes = 4096 * 4096 * 2
    assert weight_bytes < L40S.l2_mib * 2**20
    assert seconds(product(1, 4096, 4096), L40S) > weight_bytes / (1e9 * L40S.memory_gb_per_second)


def test_eight_bit_products_are_faster_where_there_are_units():
    half, fp8, int8 = (product(8192, 8192, 8192, dtype) for dtype in ("bfloat16", "float8_e4m3fn", "int8"))
    assert 1.5 < seconds(half) / seconds(fp8) <= 2
    assert seconds(fp8, A100) == pytest.approx(seconds(half, A100), 0.1)
    assert seconds(int8, A100) < 0.7 * seconds(half, A100)


def test_tensor_cores_pay_to_convert_channels_first_images():
    assert seconds(convolution(channels_last=False)) > 1.5 * seconds(convolution(channels_last=True))
    without_tensor_cores = gpu_named("p100-pcie-16gb")
    assert seconds(convolution(False), without_tensor_cores) == seconds(convolution(True), without_tensor_cores)


def test_a_layer_norm_pays_for_copying_a_permuted_input():
    dense = operand("input", (64, 56, 56, 96))
    permuted = replace(dense, strides=(96 * 56 * 56, 56, 1, 56 * 56))
    plain, copying = (
        seconds(Call("aten.native_layer_norm", (source,), (dense,), {"normalized_shape": [96]}))
        for source in (dense, permuted)
    )
    assert copying - plain > 2 * dense.distinct_bytes / (1e9 * H100.memory_gb_per_second)


def test_attention_follows_its_kernel_its_mask_and_its_direction():
    flash = seconds(attention("flash"))
    assert seconds(attention("cudnn")) < flash < seconds(attention("efficient"))
    assert 0.5 < seconds(attention("flash", is_causal=True)) / flash < 0.65
    assert seconds(attention("flash", keys_per_query=256.0)) < 0.25 * flash
    assert 2.5 < seconds(attention("flash", suffix="_backward")) / flash < 3.5


@pytest.mark.parametrize(("name", "by_cudnn"), [("h100", True), ("b200", True), ("l40s", False), ("mi300x", False)])
def test_cudnn_takes_attention_only_where_torch_prefers_it(name, by_cudnn):
    gpu = gpu_named(name)
    assert (seconds(attention("flash", cudnn_preferred=True), gpu) < seconds(attention("flash"), gpu)) == by_cudnn


def test_a_calibration_scales_the_rate_that_it_measured():
    job = mlp_job(width=8192, batch=8192)
    slow = on(job, "h100", calibration=Calibration(gpu=GpuCalibration(fp32=0.5)))
    assert slow.basis == "calibrated"
    assert slow.step_seconds == pytest.approx(2 * on(job, "h100").step_seconds, 0.1)
    assert on(job, "h100", calibration=Calibration()).basis == "fitted"


def test_what_no_measurement_covers_is_doubted_most():
    def doubt(call, gpu=H100):
        return doubts(kinds_of(tabulate([call]), False), gpu_model(), gpu).max()

    plain = product(4096, 4096, 4096, "float32")
    unknown = replace(plain, name="mine.product")
    assert min(doubt(unknown), doubt(product(4096, 4096, 4096, "float64"))) > doubt(plain, L40S) > 2 * doubt(plain)


def test_decoding_gets_quicker_as_heads_share_their_keys():
    def decoding(key_heads):
        query = operand("query", (64, 32, 1, 128), "bfloat16")
        cache = (operand(name, (64, key_heads, 4096, 128), "bfloat16") for name in ("key", "value"))
        return seconds(Call("aten._scaled_dot_product_flash_attention", (query, *cache), (query,)), A100)

    assert decoding(8) < decoding(32) / 3


def test_the_range_widens_as_less_is_known():
    def width(result):
        low, high = result.step_seconds_range
        return high / low

    large = mlp_job(width=8192, batch=8192)
    fitted, sibling, stranger = (on(large, name) for name in ("h100", "h200", "mi300x"))
    assert (fitted.basis, sibling.basis, stranger.basis) == ("fitted", "data-sheet", "data-sheet")
    assert width(fitted) < width(sibling) < width(stranger)
    assert width(on(mlp_job(width=16, batch=4), "h100")) > 2 * width(fitted)
    assert width(on(mlp_job(loader=loader(cpu_seconds=5.0)), "h100")) > 1.5 * width(fitted)
