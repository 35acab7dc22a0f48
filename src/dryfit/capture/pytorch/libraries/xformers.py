"""xformers' `memory_efficient_attention`, which chooses between the same two kernels as torch."""

import itertools
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from dryfit.capture.pytorch.kernels import attention
from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.masks import keys_per_query


def install(operators: ModuleType) -> None:
    """Where xformers is installed, its own masks serve."""
    vars(operators)["memory_efficient_attention"] = memory_efficient_attention


class AttentionBias:
    pass


class LowerTriangularMask(AttentionBias):
    pass


class BlockDiagonalMask(AttentionBias):
    def __init__(self, q_seqinfo: Any, k_seqinfo: Any) -> None:
        self.q_seqinfo, self.k_seqinfo = q_seqinfo, k_seqinfo

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_options: Any) -> Self:
        sides = (q_seqlen, kv_seqlen or q_seqlen)
        return cls(*(SimpleNamespace(seqstart_py=[0, *itertools.accumulate(lengths)]) for lengths in sides))

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, p: float = 0.0, *_args: Any, **_options: Any
) -> Tensor:
    """Tensors are (batch, tokens, width), with any axes of heads before the last."""
    device.require("xformers' attention")
    shape = (*query.shape[:-1], value.shape[-1])
    query, key, value = (each.unsqueeze(2).flatten(2, -2).transpose(1, 2) for each in (query, key, value))
    bias = attn_bias if isinstance(attn_bias, Tensor) and attn_bias.numel() else None
    bias = bias.unsqueeze(1).flatten(1, -3) if bias is not None else None
    causal = any(word in type(attn_bias).__name__ for word in ("Causal", "LowerTriangular"))
    if hasattr(attn_bias, "q_seqinfo"):
        visible = keys_per_query(_lengths(attn_bias.q_seqinfo), _lengths(attn_bias.k_seqinfo), causal)
        call = attention.Attention(query, key, value, dropout_p=p)
        kernel = attention.flash if query.dtype in attention.HALF_TYPES else attention.efficient
        output = kernel(call, attention.attributes(visible))[0]
    else:
        output = functional.scaled_dot_product_attention(query, key, value, bias, p, causal)
    return output.transpose(1, 2).reshape(shape)


def _lengths(sequences: Any) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(sequences.seqstart_py)]
