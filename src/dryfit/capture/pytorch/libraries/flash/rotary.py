"""`flash_attn.layers.rotary`: one kernel each way, which keeps only its tables for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.flash.kernel import unpacked
from dryfit.capture.pytorch.libraries.launches import launch


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, *_args: Any, inplace: bool = False, **_options: Any) -> Tensor:
    device.require("flash-attn's rotary embedding")
    if inplace:
        launch("rotary_kernel", read=[cos, sin], updated=[x])
        return x
    launch("rotary_kernel", read=[x, cos, sin], overwritten=[output := torch.empty_like(x)])
    return output


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, cos: Tensor, sin: Tensor, rotate: Any) -> Any:
        context.save_for_backward(cos, sin)
        context.rotate = rotate
        return rotate(tensor, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return context.rotate(gradient, *context.saved_tensors), None, None, None


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor, parts: Any = None) -> Any:
    """A copy, or else the tensor itself with the views that `parts` gives of it changed in place."""

    def in_place(whole: Tensor, *tables: Tensor) -> Tensor:
        for part in parts(whole):
            apply_rotary(part, *tables, inplace=True)
        return whole

    return _Rotation.apply(tensor, cos, sin, in_place if parts else apply_rotary)


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, *_args: Any, **_options: Any
) -> Any:
    return _rotated(x, cos, sin, (lambda whole: [whole]) if inplace else None)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, *_args: Any, num_heads_q: int | None = None, **_options: Any
) -> Any:
    return _rotated(qkv, cos, sin, lambda whole: unpacked(whole, num_heads_q)[:2])


def apply_rotary_emb_kv_(kv: Tensor, cos: Tensor, sin: Tensor, *_args: Any, **_options: Any) -> Any:
    return _rotated(kv, cos, sin, lambda whole: [whole[:, :, 0]])


class RotaryEmbedding(nn.Module):
    """Subclasses fill and read the tables by these names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        **_options: Any,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base, self.scale = dim, base, interleaved, scale_base, None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.ones(self.dim // 2, device=device)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        if seqlen > self._seq_len_cached or self._cos_cached.dtype != dtype:
            self._seq_len_cached = seqlen
            self._cos_cached, self._sin_cached = torch.ones(2, seqlen, self.dim // 2, device=device, dtype=dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        offset = seqlen_offset if isinstance(seqlen_offset, int) else 0
        self._update_cos_sin_cache(max_seqlen or qkv.shape[1] + offset, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, num_heads_q=num_heads_q)
        return apply_rotary_emb(qkv, *tables, inplace=True), apply_rotary_emb_kv_(kv, *tables)
