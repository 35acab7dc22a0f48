"""flash-attn's cross entropy, which makes no copy of the logits and can write their gradient over them."""

from typing import Any

import torch
from torch import Tensor, nn

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.launches import launch


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
        losses, sums, penalties = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
        launch("cross_entropy_fwd_kernel", read=[logits, labels], overwritten=[losses, sums, penalties])
        context.save_for_backward(logits, sums, labels)
        context.mark_non_differentiable(penalties)
        context.in_place = in_place
        return losses, penalties

    @staticmethod
    def backward(context: Any, gradient: Tensor, _penalties: Tensor) -> tuple[Tensor, None, None]:
        logits, sums, labels = context.saved_tensors
        result = logits if context.in_place else torch.empty_like(logits)
        launch("cross_entropy_bwd_kernel", read=[gradient, logits, sums, labels], overwritten=[result])
        return result, None, None


def cross_entropy_loss(
    logits: Tensor, labels: Tensor, *_args: Any, inplace_backward: bool = False, **_options: Any
) -> Any:
    device.require("flash-attn's cross entropy")
    return _CrossEntropy.apply(logits, labels, inplace_backward)


class CrossEntropyLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        *_args: Any,
        inplace_backward: bool = False,
        return_z_loss: bool = False,
        **_options: Any,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.inplace_backward, self.return_z_loss = inplace_backward, return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        def reduced(losses: Tensor) -> Tensor:
            if self.reduction == "mean":
                return losses.sum() / target.ne(self.ignore_index).sum()
            return losses.sum() if self.reduction == "sum" else losses

        losses, penalties = cross_entropy_loss(input, target, inplace_backward=self.inplace_backward)
        return (reduced(losses), reduced(penalties)) if self.return_z_loss else reduced(losses)
