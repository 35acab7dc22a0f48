"""`flash_attn.bert_padding`: take the padding out of a batch, and put it back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _Rows(torch.autograd.Function):
    """Unlike indexing, whose backward pass sorts the indices, this relies on their being distinct."""

    @staticmethod
    def forward(context: Any, source: Tensor, indices: Tensor) -> Tensor:
        context.save_for_backward(indices)
        context.rows = len(source)
        return source.index_select(0, indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return index_put_first_axis(gradient, context.saved_tensors[0], context.rows), None


def index_first_axis(source: Tensor, indices: Tensor) -> Any:
    return _Rows.apply(source, indices)


def index_first_axis_residual(source: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(source, indices), source


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return *_unpadded(hidden_states, kept, kept.sum(-1, dtype=torch.int32)), used


def unpad_input_for_concatenated_sequences(hidden_states: Tensor, attention_mask_in_length: Tensor) -> tuple[Any, ...]:
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths > 0])


def _unpadded(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten()
    offsets = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, int(lengths.max())
