"""Split composite operators into the kernels and temporaries of the CUDA backend (backends/cuda/ops.py)."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.launches import launch

# Every GPU multiplies 4 rows by packed weights directly, and hardly any does past 512. Between, it depends on the GPU.
_ALWAYS_FUSED_ROWS, _FUSED_ROWS, _RARELY_FUSED_ROWS = 4, 16, 512
_OUTLIER_SHARE = 0.001

_library = torch.library.Library("bitsandbytes", "IMPL")
Kernel = Callable[..., Any]
"""Takes the operator, then its arguments."""


def install(_module: ModuleType) -> None:
    kernels: dict[str, Kernel] = {
        "gemm_4bit": _multiply_packed,
        "int8_double_quant": _quantise_both_ways,
        "int8_mixed_scaled_mm": _portable,
        "int8_mm_dequant": _rescale,
        "int8_scaled_mm": _portable,
        "int8_vectorwise_dequant": _portable,
        "int8_vectorwise_quant": _quantise_rows,
        "optimizer_update_32bit": _update,
        "optimizer_update_8bit_blockwise": _update,
    }
    for name, kernel in kernels.items():
        if packet := getattr(torch.ops.bitsandbytes, name, None):  # older releases lack some
            _library.impl(name, _bound(kernel, packet.default), "AutogradMeta")


def _bound(kernel: Kernel, operator: OpOverload) -> Callable[..., Any]:
    return lambda *args: kernel(operator, *args)


def _portable(operator: OpOverload, *args: Any) -> Any:
    """The library's own version in terms of other operators, which CUDA uses too."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


def _single(operator: OpOverload, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args)


def _multiply_packed(operator: OpOverload, inputs: Tensor, *args: Any) -> Any:
    rows = math.prod(inputs.shape[:-1])
    if _ALWAYS_FUSED_ROWS < rows <= _RARELY_FUSED_ROWS:
        device.guesses.add(f"4-bit weights are unpacked for more than {_FUSED_ROWS} rows; the limit varies by GPU")
    return (_single if rows <= _FUSED_ROWS else _portable)(operator, inputs, *args)


def _quantise_rows(operator: OpOverload, values: Tensor, threshold: float = 0.0) -> tuple[Any, ...]:
    quantised, scales, _ = _single(operator, values.contiguous(), 0.0)
    if not threshold:
        return quantised, scales, None
    device.guesses.add(f"{_OUTLIER_SHARE:.1%} of the features are outliers, which 8-bit layers multiply in 16 bits")
    is_outlier = values.abs() >= threshold
    with device.guesses.muted():
        bool(is_outlier.any())
        is_outlier.any(0)
        torch.cuda.synchronize()  # to learn how many columns have one
    columns = torch.arange(math.ceil(_OUTLIER_SHARE * values.shape[-1]), device=values.device)
    quantised.index_fill_(-1, columns, 0)
    return quantised, scales, columns


def _quantise_both_ways(_operator: OpOverload, values: Tensor, threshold: float = 0.0) -> tuple[Any, ...]:
    by_rows, row_scales, outliers = torch.ops.bitsandbytes.int8_vectorwise_quant(values, threshold)
    column_scales = values.abs().flatten(0, -2).amax(0).float()
    by_columns = (values * 127 / column_scales).round().to(torch.int8)
    return by_rows, by_columns, row_scales, column_scales, outliers


def _rescale(
    operator: OpOverload, sums: Tensor, rows: Tensor, columns: Tensor, dtype: Any = None, bias: Tensor | None = None
) -> Any:
    """The kernel knows only float16. Other types take more passes."""
    adds_later = bias is not None and bias.dtype != torch.float16
    result = _single(operator, sums, rows, columns, torch.float16, None if adds_later else bias)
    return (result.add_(bias) if adds_later else result).to(dtype or torch.float16)


def _update(operator: OpOverload, optimizer: str, *args: Any) -> None:
    """Recorded without the step's number, which would make every step look different."""
    named = dict(zip((argument.name for argument in operator._schema.arguments[1:]), args, strict=False))
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    read = [tensors.pop(name) for name in ("g", "qmap1", "qmap2") if name in tensors]
    launch(f"{operator._opname}:{optimizer}", read, updated=list(tensors.values()))
