"""The published timings of single kernels, each as the call that a dry run would record. They serve the fit alone."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from split import Row
from tables import machine_of, rows

from dryfit.hardware.specs import Gpu
from dryfit.records.graph import Call, Operand

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1}
# Shorter timings are mostly the launch.
_LEAST_MS = 0.15
# aiconfigurator times short bursts, which the power limit hardly checks. An H100 reaches 930 TFLOP/s in them and 794.5
# in stas00/ml-engineering. This many more watts give that ratio.
_BURST_POWER = 1.27
_NEUSIGHT_SWEEPS = {"add": 2, "mul": 2, "addu": 1, "mulu": 1, "relu": 1, "gelu": 1, "tanh": 1}
# FlashAttention-3 and TensorRT-LLM use each generation's own matrix instructions, as cuDNN does.
_ATTENTION_LIKE = {
    "vllm_flash_attn": "flash",
    "vllm_flash_attn_fa2": "flash",
    "vllm_flash_attn_fa3": "cudnn",
    "vllm_flashinfer_trtllmprefill": "cudnn",
}


class KernelCase(NamedTuple):
    kind: str
    gpu: Gpu
    call: Call
    seconds: float
    includes_launch: bool


def kernel_cases(folder: Path) -> list[KernelCase]:
    return [*_neusight(folder), *_products(folder), *_attention(folder)]


def _tensor(name: str, *shape: int, dtype: str = "float32") -> Operand:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Operand(name, shape, strides, dtype, _ELEMENT_BYTES[dtype])


def _gpu(row: Row) -> Gpu:
    gpu = machine_of(row).gpu
    assert gpu is not None
    return gpu


def _in_a_burst(row: Row) -> Gpu:
    return replace(_gpu(row), watts=_gpu(row).watts * _BURST_POWER)


def _neusight(folder: Path) -> Iterator[KernelCase]:
    for row in rows(folder, "kernels_neusight_fp32", "fitting"):
        if float(row["ms"]) >= _LEAST_MS and (call := _neusight_call(row)):
            kind = "elementwise" if row["op"] in _NEUSIGHT_SWEEPS else row["op"]
            # Its "test" shapes are those of real models, and the others are drawn at random.
            yield KernelCase(f"{kind} {row['split']}", _gpu(row), call, float(row["ms"]) / 1e3, includes_launch=True)


def _neusight_call(row: Row) -> Call | None:
    b, m, n, k, h = (int(row[column] or 0) for column in "BMNKH")
    sweep = (_tensor("self", b, h),), (_tensor("", b, h),)
    match row["op"]:
        case "linear":
            inputs = _tensor("self", k), _tensor("mat1", b * m, n), _tensor("mat2", n, k)
            return Call("aten.addmm", inputs, (_tensor("", b * m, k),))
        case "bmm":
            return Call("aten.bmm", (_tensor("self", b, m, n), _tensor("mat2", b, n, k)), (_tensor("", b, m, k),))
        case "conv":
            return _convolution(row)
        case "softmax":
            return Call("aten._softmax", *sweep, {"dim": -1})
        case "ln":
            return Call("aten.native_layer_norm", *sweep, {"normalized_shape": [h]})
        case op if op in _NEUSIGHT_SWEEPS:
            return Call(f"aten.{op}", sweep[0] * _NEUSIGHT_SWEEPS[op], sweep[1], kind="pointwise")
    return None


def _convolution(row: Row) -> Call:
    columns = "B", "c_in", "c_out", "kernel", "in_size", "stride", "padding"
    batch, channels, filters, window, side, stride, padding = (int(row[column]) for column in columns)
    result_side = (side + 2 * padding - window) // stride + 1
    inputs = _tensor("input", batch, channels, side, side), _tensor("weight", filters, channels, window, window)
    attributes: dict[str, Any] = {"stride": [stride, stride], "groups": 1}
    return Call("aten.convolution", inputs, (_tensor("", batch, filters, result_side, result_side),), attributes)


def _products(folder: Path) -> Iterator[KernelCase]:
    """The fp8 rows are left out, since they time vLLM's quantisation as well."""
    for row in rows(folder, "kernels_gemm_aic", "fitting"):
        m, n, k = (int(row[column]) for column in "mnk")
        gpu, dtype = _in_a_burst(row), row["dtype"]
        # Timing a product again and again leaves its weight in L2, where a real step would not.
        weight_matters = m < 256 and n * k < gpu.l2_mib * 2**20
        if dtype == "bfloat16" and not weight_matters:
            inputs = _tensor("self", m, k, dtype=dtype), _tensor("mat2", k, n, dtype=dtype)
            call = Call("aten.mm", inputs, (_tensor("", m, n, dtype=dtype),))
            yield KernelCase("thin product" if m < 256 else "product", gpu, call, float(row["ms"]) / 1e3, False)


def _attention(folder: Path) -> Iterator[KernelCase]:
    for row in rows(folder, "kernels_attention_fwd_aic", "fitting"):
        batch, length, heads, key_heads, width = (
            int(row[column]) for column in ("batch", "seq_len", "heads", "kv_heads", "head_dim")
        )
        like = _ATTENTION_LIKE.get(row["kernel"])
        if like and width <= 128 and length >= 64 and float(row["ms"]) >= _LEAST_MS:
            query, key, value, result = (
                _tensor(name, batch, count, length, width, dtype="bfloat16")
                for name, count in (("query", heads), ("key", key_heads), ("value", key_heads), ("", heads))
            )
            call = Call(
                f"aten._scaled_dot_product_{like}_attention", (query, key, value), (result,), {"is_causal": True}
            )
            yield KernelCase("attention", _in_a_burst(row), call, float(row["ms"]) / 1e3, False)
