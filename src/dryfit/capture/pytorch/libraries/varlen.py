"""torch's own attention over sequences of several lengths, which is flash-attn's kernel."""

from types import ModuleType
from typing import Any

from torch import Tensor

from dryfit.capture.pytorch.libraries.flash import kernel
from dryfit.capture.pytorch.libraries.masks import NO_WINDOW


def install(module: ModuleType) -> None:
    vars(module)["varlen_attn"] = varlen_attn


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    offsets = cu_seq_q, cu_seq_q if cu_seq_k is None else cu_seq_k
    mask = kernel.Options(is_causal, options.get("window_size", NO_WINDOW), library="")
    results = kernel.ragged((query, key, value), offsets, (max_q, max_k), mask)
    return results if getattr(options.get("return_aux"), "lse", False) else results[0]
