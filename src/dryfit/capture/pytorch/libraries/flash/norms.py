"""flash-attn's norms, which add a residual in the same kernel and keep only the sum for the backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.launches import launch


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, residual: Tensor | None, wide: bool, *weights: Tensor) -> tuple[Tensor, ...]:
        total_type = residual.dtype if residual is not None else torch.float32 if wide else x.dtype
        total = x if residual is None and total_type == x.dtype else torch.empty_like(x, dtype=total_type)
        output, scales = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
        read = [x, *weights] if residual is None else [x, residual, *weights]
        launch("layer_norm_fwd_kernel", read, overwritten=[output, scales] if total is x else [output, scales, total])
        context.save_for_backward(total, scales, *weights)
        context.set_materialize_grads(False)
        context.has_residual = residual is not None
        return output, total

    @staticmethod
    def backward(context: Any, gradient: Tensor, *of_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, scales, *weights = context.saved_tensors
        of_input, *of_weights = results = list(map(torch.empty_like, (gradient, *weights)))
        if context.has_residual and total.dtype != gradient.dtype:
            results.append(torch.empty_like(total))
        read = [each for each in (gradient, *of_total, total, scales, *weights) if each is not None]
        launch("layer_norm_bwd_kernel", read, overwritten=results)
        of_residual = of_input if total.dtype == gradient.dtype else results[-1]
        return of_input, of_residual if context.has_residual else None, None, *of_weights


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    **_options: Any,
) -> Any:
    device.require("flash-attn's norm")
    weights = [weight] if bias is None else [weight, bias]
    dropped = functional.dropout(x, dropout_p) if dropout_p else x
    results = _Norm.apply(dropped, residual, residual_in_fp32, *weights)
    return results if prenorm else results[0]


rms_norm_fn = functools.partial(layer_norm_fn, is_rms_norm=True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    return rms_norm_fn(x, weight, None)


class RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **_options: Any,
    ) -> None:
        super().__init__()
        self.eps, self.dropout_p = eps, dropout_p
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout = self.dropout_p if self.training else 0.0
        return rms_norm_fn(
            x, self.weight, None, residual, dropout_p=dropout, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )
