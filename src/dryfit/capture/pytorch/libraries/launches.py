"""Operators that put a library's own kernel in the trace, by the same path as torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dryfit.capture.pytorch.blocks import block_of

_SCHEMAS = {
    "custom_kernel": "(str kernel, Tensor[] read, Tensor(a!)[] updated, Tensor(b!)[] overwritten, float depth) -> ()",
    "managed_memory": "(Tensor(a!) self) -> ()",
}

_library = torch.library.Library("dryfit", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(_name + _schema)
    _library.impl(_name, lambda *_: None, "Meta")  # with no CPU kernel, what it writes becomes unknown
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def launch(
    kernel: str,
    read: Sequence[Tensor] = (),
    updated: Sequence[Tensor] = (),
    overwritten: Sequence[Tensor] = (),
    depth: float = 0.0,
) -> None:
    """Record a kernel that passes over its tensors once. Its products take `depth` multiply-adds an element written."""
    if not any(map(block_of, (*read, *updated, *overwritten))):
        raise ValueError(f"The GPU kernel {kernel} was given no tensor on the GPU")
    torch.ops.dryfit.custom_kernel(kernel, list(read), list(updated), list(overwritten), depth)


def mark_managed(tensor: Tensor) -> None:
    """Record that the tensor is in CUDA's unified memory, which torch's allocator knows nothing of."""
    torch.ops.dryfit.managed_memory(tensor)
