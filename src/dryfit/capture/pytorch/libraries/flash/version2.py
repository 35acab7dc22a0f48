"""`flash_attn`. Transformers reads these signatures to learn which features it may use."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dryfit.capture.pytorch.libraries.flash import kernel
from dryfit.capture.pytorch.libraries.masks import NO_WINDOW


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    output, sums = kernel.batched(q, k, v, kernel.Options(causal, window_size, dropout_p))
    return (output, sums, None) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = kernel.Options(causal, window_size, dropout_p)
    output, sums = kernel.ragged((q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)
    return (output, sums, None) if return_attn_probs else output


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    *,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    return_softmax_lse: bool = False,
    **_options: Any,
) -> Any:
    output, sums = kernel.cached(q, (k_cache, v_cache), (k, v), cache_seqlens, kernel.Options(causal, window_size))
    return (output, sums) if return_softmax_lse else output
