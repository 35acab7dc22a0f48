"""Describe a call of a torch operator as a `Call` record."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch._ops import OpOverload

from dryfit.records.graph import Call, Operand

# These run no kernel, though their schemas do not show it.
_NO_KERNEL = frozenset({
    "aten._unsafe_view", "aten.empty", "aten.empty_like", "aten.empty_permuted", "aten.empty_strided",
    "aten.new_empty", "aten.new_empty_strided", "aten.record_stream", "aten.resize_", "aten.set_",
    "aten.unsafe_split", "aten.unsafe_split_with_sizes",
})  # fmt: skip
# The number that all of autograd's AccumulateGrad nodes share.
_ACCUMULATES = 2**64 - 1


def operator_name(operator: OpOverload) -> str:
    return operator._schema.name.replace("::", ".")


def operator_kind(operator: OpOverload) -> Literal["kernel", "pointwise", "reduction", "view"]:
    tags = {tag.name for tag in operator.tags}
    if operator.is_view or "inplace_view" in tags or operator_name(operator) in _NO_KERNEL:
        return "view"
    if "pointwise" in tags:
        return "pointwise"
    return "reduction" if "reduction" in tags else "kernel"


def autograd_node() -> int:
    """`Op.node` for the op that is running. Autograd has numbered its node by now, if it makes one."""
    if torch.is_grad_enabled():
        return torch._C._autograd._get_sequence_nr()
    node = torch._C._current_autograd_node()
    number: int = _ACCUMULATES if node is None else node._sequence_nr()
    return 0 if number == _ACCUMULATES else -number - 1


def operand(tensor: torch.Tensor, name: str = "", written: bool = False) -> Operand:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout is not torch.strided:
        return Operand(
            name,
            (tensor._nnz(), math.prod(tensor.shape[tensor.sparse_dim() :])),
            (1, 1),
            dtype,
            tensor.element_size(),
            written,
        )
    return Operand(name, tuple(tensor.size()), tensor.stride(), dtype, tensor.element_size(), written)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors in nested lists and tuples, in order."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from tensors_in(member)


def describe(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: object, syncs: bool = False
) -> Call:
    """Inputs come in the order of `tensors_in((*args, *kwargs.values()))`."""
    parameters = {parameter.name: parameter for parameter in operator._schema.arguments}
    inputs: list[Operand] = []
    attributes = {
        name: _plain(parameter.default_value) for name, parameter in parameters.items() if parameter.has_default_value()
    }
    for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
        alias = parameters[name].alias_info
        operands = [operand(tensor, name, bool(alias and alias.is_write)) for tensor in tensors_in(value)]
        if operands:
            inputs += operands
            attributes.pop(name, None)
        else:
            attributes[name] = _plain(value)
    # A sparse operand is described by its stored values, which no dense op's cost model could read.
    is_sparse = any(tensor.layout is not torch.strided for tensor in tensors_in((*args, result)))
    return Call(
        f"sparse.{operator_name(operator)}" if is_sparse else operator_name(operator),
        tuple(inputs),
        tuple(operand(tensor) for tensor in tensors_in(result)),
        {name: value for name, value in attributes.items() if value is not None and name != "device"},
        operator_kind(operator),
        syncs,
    )


def _plain(value: object) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(member) for member in value]
    if isinstance(value, (torch.dtype, torch.memory_format)):
        return str(value).removeprefix("torch.")
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, (int, str)) else None
