"""FlexAttention, which is a fused kernel only under `torch.compile`, and otherwise holds every score in memory."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dryfit.capture.pytorch.blocks import backstage
from dryfit.capture.pytorch.kernels import attention
from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.values import real_or_guessed
from dryfit.instrument.scopes import Scopes
from dryfit.instrument.trace import Trace
from dryfit.script.patching import wrap

# Coprime, so that the rows and columns sampled do not keep step with each other.
_SAMPLED_QUERIES, _SAMPLED_KEYS = 127, 1021


def install(module: ModuleType, scopes: Scopes, trace: Trace) -> None:
    def attend(
        _compile: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if scopes.compiled:
            device.guesses.add("compiled FlexAttention is costed as torch's fused attention over the unmasked keys")
            share = 1.0 if block_mask is None else _visible_share(block_mask, query, key, trace)
            is_flash = query.dtype in attention.HALF_TYPES and query.shape[-1] == value.shape[-1]
            kernel = attention.flash if is_flash else attention.efficient
            output, sums = kernel(attention.Attention(query, key, value), attention.attributes(share * key.shape[2]))
        else:
            output, sums = _unfused(query, key, value)
        if request := options.get("return_aux"):
            return output, module.AuxOutput(*(sums if wanted else None for wanted in request))
        return (output, sums) if options.get("return_lse") else output

    wrap(module, "flex_attention", attend)


def _unfused(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    device.guesses.add("FlexAttention outside `torch.compile` holds every score, and is costed as plain attention")
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (query @ key.mT).float()
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def _visible_share(mask: Any, query: Tensor, key: Tensor, trace: Trace) -> float:
    """Sampled from the mask's function, since its table of blocks is often too large to have known values."""
    if not hasattr(mask, "visible_share"):
        start = trace.position
        rows, columns = _spread(query, _SAMPLED_QUERIES), _spread(key, _SAMPLED_KEYS)
        first = rows.new_zeros(1, 1)
        visible = mask.mask_mod(first, first, rows[:, None], columns[None])
        with backstage():
            mask.visible_share = math.ceil(real_or_guessed(visible)[0].float().mean().item() * 100) / 100
        del rows, columns, first, visible
        trace.rewind(start)
    return float(mask.visible_share)


def _spread(tensor: Tensor, count: int) -> Tensor:
    return (2 * torch.arange(count, device=tensor.device) + 1) * tensor.shape[2] // (2 * count)
