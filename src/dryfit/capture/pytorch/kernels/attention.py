"""Choose the attention kernel by torch's rules (aten/src/ATen/native/transformers/cuda/sdp_utils.cpp).

Hopper and Blackwell try cuDNN first. It keeps the same tensors for backward as the kernel that other GPUs choose, so
that kernel is recorded with the attribute `cudnn_preferred`, and one capture serves them all.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _SDPBackend as Backend
from torch.nn import functional

from dryfit.capture.pytorch.abilities import Abilities
from dryfit.capture.pytorch.kernels.annotations import annotated
from dryfit.capture.pytorch.kernels.overrides import override

aten = torch.ops.aten
Tensor = torch.Tensor

AMPERE = (8, 0)
HALF_TYPES = (torch.float16, torch.bfloat16)
MOST_FLASH_HEAD_SIZE = 256
_ALIGNMENT = 8
_UNFUSED_ON_OLDER_GPUS = "this attention has no fused kernel before Ampere, and needs more memory there"
# The source that these rules follow gives efficient attention grouped queries. Older releases fall back to math.
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"
# It also keeps cuDNN for dropout in whole sixteenths, and gives it wider heads on the GPUs that prefer it.
_CUDNN_AS_IN_SOURCE = torch.__version__ >= "2.14"
_CUDNN_FIRST_ON = (9, 10)
_MOST_CUDNN_HEAD_SIZE = 128
_WIDE_CUDNN_HEADS = ((192, 128), (256, 256))
_DEFAULT_ORDER = torch._C._get_sdp_priority_order()


@dataclass(frozen=True)
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def head_size(self) -> int:
        return self.query.shape[-1]

    @property
    def grouped(self) -> bool:
        return self.query.shape[1] != self.key.shape[1]

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.tensors)

    @property
    def fusable(self) -> bool:
        return (
            all(each.dim() == 4 and each.stride(-1) == 1 and each.numel() for each in self.tensors)
            and len({(each.dtype, each.shape[0]) for each in self.tensors}) == 1
            and self.key.shape[-1] == self.head_size
            and self.key.shape[1:3] == self.value.shape[1:3]
            and (self.enable_gqa or not self.grouped)
        )

    def additive_mask(self) -> Tensor | None:
        if self.attn_mask is None or self.attn_mask.dtype != torch.bool:
            return self.attn_mask
        keep = torch.zeros((), dtype=self.query.dtype)
        return torch.where(self.attn_mask, keep, -math.inf)


def install(abilities: Abilities | None) -> None:
    def attention(*args: Any, **kwargs: Any) -> Any:
        call = Attention(*args, **kwargs)
        if not call.fusable:
            return NotImplemented
        return _on_cpu(call) if abilities is None else _on_gpu(call, abilities)

    override(aten.scaled_dot_product_attention.default, attention)


def _on_cpu(call: Attention) -> Any:
    learns_mask = call.attn_mask is not None and call.attn_mask.requires_grad
    if call.dropout_p or learns_mask or call.value.shape[-1] != call.head_size:
        return NotImplemented
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *call.tensors, 0.0, call.is_causal, attn_mask=call.additive_mask(), scale=call.scale
    )[0]


def _on_gpu(call: Attention, abilities: Abilities) -> Any:
    suits = {
        Backend.FLASH_ATTENTION: _suits_flash(call),
        Backend.EFFICIENT_ATTENTION: _suits_efficient(call),
        Backend.CUDNN_ATTENTION: _suits_cudnn(call),
        Backend.MATH: torch.backends.cuda.math_sdp_enabled(),
    }
    order = torch._C._get_sdp_priority_order()
    choice = next((backend for backend in map(Backend, order) if suits.get(backend)), Backend.MATH)
    cudnn_first = order == _DEFAULT_ORDER and _cudnn_is_preferred() and _suits_cudnn(call, wide_heads=True)
    if choice == Backend.MATH:
        return _cudnn(call, {})[0] if cudnn_first and _tries_cudnn_first(abilities) else NotImplemented
    # Before Ampere there is only efficient attention, and not in bfloat16. Where it can take the others' place,
    # one graph holds for old and new GPUs.
    older_gpus_differ = not suits[Backend.EFFICIENT_ATTENTION] or call.query.dtype == torch.bfloat16
    if older_gpus_differ and not abilities.kernel_needs(AMPERE, _UNFUSED_ON_OLDER_GPUS):
        return NotImplemented
    kernel = _KERNELS[choice] if abilities.shown.capability >= AMPERE else efficient
    return kernel(call, attributes(cudnn_preferred=cudnn_first and kernel is not _cudnn))[0]


def _tries_cudnn_first(abilities: Abilities) -> bool:
    """Where the others fall back to math, the GPUs differ too much in memory to share a capture."""
    reason = "only cuDNN fuses this attention, on Hopper and Blackwell"
    return bool(
        abilities.branch("capability", lambda capability: capability[0] in _CUDNN_FIRST_ON, reason)
        and abilities.branch("name", lambda name: not name.startswith("AMD "), reason)
    )


def _cudnn_is_preferred() -> bool:
    setting = os.environ.get
    return setting("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1" and setting("TORCH_CUDNN_SDPA_PREFERRED") != "0"


def _suits_flash(call: Attention) -> bool:
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and call.query.dtype in HALF_TYPES
        and call.attn_mask is None
        and call.value.shape[-1] == call.head_size <= MOST_FLASH_HEAD_SIZE
        and not (call.is_causal and call.query.shape[2] != call.key.shape[2])
    )


def _suits_efficient(call: Attention) -> bool:
    alignment = 16 // call.query.element_size()
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and call.query.dtype in (*HALF_TYPES, torch.float32)
        and call.head_size % alignment == 0 == call.value.shape[-1] % alignment
        and (_EFFICIENT_TAKES_GROUPS or not call.grouped)
    )


def _suits_cudnn(call: Attention, wide_heads: bool = False) -> bool:
    sizes = call.head_size, call.value.shape[-1]
    takes_wide = wide_heads and _CUDNN_AS_IN_SOURCE and sizes in _WIDE_CUDNN_HEADS
    deterministic = torch.are_deterministic_algorithms_enabled()
    return (
        torch.backends.cuda.cudnn_sdp_enabled()
        and call.query.dtype in HALF_TYPES
        and (takes_wide or all(size <= _MOST_CUDNN_HEAD_SIZE and size % _ALIGNMENT == 0 for size in sizes))
        and call.key.shape[2] > 1
        and not (_CUDNN_AS_IN_SOURCE and call.dropout_p * 16 % 1)
        and not (call.attn_mask is not None and call.attn_mask.requires_grad)
        and not (deterministic and not torch.is_deterministic_algorithms_warn_only_enabled())
    )


def attributes(keys_per_query: float | None = None, cudnn_preferred: bool = False, library: str = "") -> dict[str, Any]:
    """`keys_per_query` is the mean that a mask leaves, where `is_causal` does not say it."""
    found = {"keys_per_query": keys_per_query, "cudnn_preferred": cudnn_preferred, "library": library}
    return {name: value for name, value in found.items() if value}


def flash(call: Attention, more: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Like the other kernels, it returns the output and the logarithm of each row's sum."""
    padding = -call.head_size % _ALIGNMENT
    tensors = [functional.pad(each, (0, padding)) if padding else each for each in call.tensors]
    output, sums = _run("flash", call, more, *tensors, call.dropout_p, call.is_causal, False)
    return output[..., : call.head_size] if padding else output, sums


def efficient(call: Attention, more: dict[str, Any]) -> tuple[Tensor, Tensor]:
    bias = call.additive_mask()
    if bias is not None:
        if any(stride % _ALIGNMENT for stride in bias.stride()[:-1]):
            width = bias.shape[-1]
            bias = functional.pad(bias, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
        bias = bias.expand(*call.query.shape[:3], call.key.shape[2])
    return _run("efficient", call, more, *call.tensors, bias, call.trains, call.dropout_p, call.is_causal)


def _cudnn(call: Attention, more: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return _run("cudnn", call, more, *call.tensors, call.additive_mask(), call.trains, call.dropout_p, call.is_causal)


def _run(kind: str, call: Attention, more: dict[str, Any], *args: Any) -> tuple[Tensor, Tensor]:
    name = f"_scaled_dot_product_{kind}_attention"
    forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
    output, sums, *_ = annotated(forward, backward, more, *args, scale=call.scale)
    return output, sums


_KERNELS: dict[Backend, Callable[[Attention, dict[str, Any]], tuple[Tensor, Tensor]]] = {
    Backend.FLASH_ATTENTION: flash,
    Backend.EFFICIENT_ATTENTION: efficient,
    Backend.CUDNN_ATTENTION: _cudnn,
}
