"""flash-attn's kernels as torch's own flash attention, which is built from the same source and keeps the same tensors.

Tensors come as (batch, tokens, heads, width), or as (tokens, heads, width) with the offsets of their sequences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dryfit.capture.pytorch.blocks import backstage
from dryfit.capture.pytorch.kernels import attention
from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.masks import NO_WINDOW, keys_per_query
from dryfit.capture.pytorch.values import real_or_guessed

Tensor = torch.Tensor


class Options(NamedTuple):
    causal: bool
    window: Sequence[int]
    dropout: float = 0.0
    uses_hopper: bool = False
    """Version 3 uses Hopper's own instructions, as cuDNN does, and is costed like it."""
    library: str = "flash-attn"


def batched(query: Tensor, key: Tensor, value: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each row's sum."""
    queries, keys = query.shape[1], key.shape[1]
    is_plain = tuple(options.window) == NO_WINDOW and (queries == keys or not options.causal)
    visible = None if is_plain else keys_per_query([queries], [keys], options.causal, options.window)
    return _attend(query, key, value, options, visible)


def ragged(
    tensors: Sequence[Tensor], offsets: Sequence[Tensor], longest: Sequence[Any], options: Options
) -> tuple[Tensor, Tensor]:
    """`offsets` and `longest` are for the queries, then the keys."""
    queries, keys = (_lengths(offsets[side], len(tensors[side]), int(longest[side])) for side in (0, 1))
    query, key, value = (each.unsqueeze(0) for each in tensors)
    output, sums = _attend(query, key, value, options, keys_per_query(queries, keys, options.causal, options.window))
    return output.squeeze(0), sums.squeeze(0)


def cached(
    query: Tensor, caches: Sequence[Tensor], new: Sequence[Tensor | None], filled: Any, options: Options
) -> tuple[Tensor, Tensor]:
    """Append the new keys and values to their caches, and attend to the longest sequence there."""
    with backstage():
        values, guessed = real_or_guessed(torch.as_tensor(caches[0].shape[1] if filled is None else filled))
        length = caches[0].shape[1] if guessed else int(values.max())
    added = 0 if new[0] is None else new[0].shape[1]
    # A paged cache has no axis for the batch, so these views have only the right sizes.
    key, value = (_reshaped(cache, len(query), length + added) for cache in caches)
    for cache, tokens in zip(caches, new, strict=True):
        if tokens is not None:
            _reshaped(cache, len(query), added).copy_(tokens)
    return batched(query, key, value, options)


def unpacked(packed: Tensor, query_heads: int | None) -> Sequence[Tensor]:
    """Queries, keys and values that are stacked on an axis of their own, or joined along the heads."""
    if packed.dim() == 5 or query_heads is None:
        return packed.unbind(2)
    key_heads = (packed.shape[2] - query_heads) // 2
    return packed.split_with_sizes([query_heads, key_heads, key_heads], 2)


def _reshaped(cache: Tensor, batch: int, tokens: int) -> Tensor:
    tokens = min(tokens, cache.shape[0] * cache.shape[1] // batch)
    return cache.as_strided((batch, tokens, *cache.shape[2:]), (tokens * cache.stride(1), *cache.stride()[1:]))


def _lengths(offsets: Tensor, tokens: int, longest: int) -> list[int]:
    with backstage():
        values, guessed = real_or_guessed(offsets)
        lengths: list[int] = values.diff().tolist()
    if guessed:
        device.guesses.add("the sequences' lengths depend on the weights, and each is taken to be the longest")
        return [min(longest, tokens)] * len(lengths)
    device.guesses.add("attention without padding is sized by the tokens in the batches that were run")
    return lengths


def _attend(
    query: Tensor, key: Tensor, value: Tensor, options: Options, visible: float | None
) -> tuple[Tensor, Tensor]:
    device.require("FlashAttention", attention.AMPERE)
    _check(query, key, value, options)
    query, key, value = (
        (each if each.stride(-1) == 1 else each.contiguous()).transpose(1, 2) for each in (query, key, value)
    )
    call = attention.Attention(query, key, value, dropout_p=options.dropout, is_causal=bool(options.causal))
    kernel = attention.flash if value.shape[-1] == query.shape[-1] else attention.efficient
    output, sums = kernel(call, attention.attributes(visible, options.uses_hopper, options.library))
    return output.transpose(1, 2), sums


def _check(query: Tensor, key: Tensor, value: Tensor, options: Options) -> None:
    """What would stop the real run (csrc/flash_attn/flash_api.cpp)."""
    types = {each.dtype for each in (query, key, value)}
    allowed = (*attention.HALF_TYPES, torch.float8_e4m3fn) if options.uses_hopper else attention.HALF_TYPES
    if len(types) > 1 or query.dtype not in allowed:
        raise RuntimeError(f"FlashAttention takes either fp16 or bf16, and got {sorted(map(str, types))}")
    if query.shape[-1] > attention.MOST_FLASH_HEAD_SIZE:
        raise RuntimeError(f"FlashAttention takes heads of at most 256 elements, and got {query.shape[-1]}")
    if query.shape[2] % key.shape[2]:
        raise RuntimeError(f"FlashAttention cannot share {key.shape[2]} key heads among {query.shape[2]} query heads")
