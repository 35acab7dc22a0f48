"""`flash_attn_interface`, which is FlashAttention-3. It has no dropout, and orders its arguments differently."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dryfit.capture.pytorch.libraries.flash import kernel
from dryfit.capture.pytorch.libraries.flash.version2 import flash_attn_with_kvcache as flash_attn_with_kvcache
from dryfit.capture.pytorch.libraries.masks import NO_WINDOW


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Sequence[int] = NO_WINDOW,
    return_attn_probs: bool = False,
    **_options: Any,
) -> Any:
    results = kernel.batched(q, k, v, kernel.Options(causal, window_size, uses_hopper=True))
    return results if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, num_heads_q: int | None = None, **options: Any) -> Any:
    q, k, v = kernel.unpacked(qkv, num_heads_q)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **_options: Any,
) -> Any:
    options = kernel.Options(causal, window_size, uses_hopper=True)
    results = kernel.ragged((q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)
    return results if return_attn_probs else results[0]
