"""Work out once what an op returns for given argument shapes, and replay that for every later call.

Many of torch's meta kernels are Python and take hundreds of microseconds. Skipping them is most of the speed.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from dryfit.capture.pytorch.blocks import META
from dryfit.capture.pytorch.kernels.custom import python_body
from dryfit.instrument.calls import operator_kind, operator_name
from dryfit.records.graph import Call

# Bound now, before the factories are wrapped.
_empty_strided = torch.empty_strided
_Tensor = torch.Tensor
_STRIDED = torch.strided


# These read the values of arguments that stay on the host, and so cannot be replayed from shapes.
_READS_HOST_VALUES = frozenset({"aten._pack_padded_sequence"})
# These are tagged as having shapes that depend on values, though only one way of calling them does.
_USUALLY_STATIC = frozenset({"aten.index", "aten._local_scalar_dense"})


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    is_view: bool
    aliases_input: bool
    """Its results share storage with an input, or it changes an input's shape."""
    depends_on_values: bool
    reads_host_values: bool
    floats_matter: bool
    """A float argument can change its shapes or its cost. A learning rate cannot, and differs every step."""
    python_body: Callable[..., Any] | None


@functools.cache
def traits_of(operator: OpOverload) -> Traits:
    name, kind = operator_name(operator), operator_kind(operator)
    is_view = kind == "view" and "empty" not in name
    dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
    return Traits(
        name,
        is_view,
        aliases_input=is_view or any(argument.is_out for argument in operator._schema.arguments),
        depends_on_values=(bool(dynamic) and name not in _USUALLY_STATIC) or name == "torchvision.nms",
        reads_host_values=name in _READS_HOST_VALUES,
        floats_matter=not (kind == "pointwise" or name.endswith("_") or "_foreach_" in name),
        python_body=python_body(operator),
    )


def with_tensors(values: Sequence[Any], replace: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    """The values, with each tensor in them or in their nested lists replaced."""
    # No nested function: a recursive one is a reference cycle, which would keep tensors alive.
    return [
        replace(value)
        if isinstance(value, _Tensor)
        else type(value)(with_tensors(value, replace))
        if type(value) in (list, tuple)
        else value
        for value in values
    ]


def signature(values: Sequence[Any], tensors: list[torch.Tensor], floats_matter: bool) -> Hashable:
    """A key for these arguments' shapes. The tensors among them are appended to `tensors`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            parts.append(value)
        elif isinstance(value, _Tensor):
            tensors.append(value)
            parts.append((value.size(), value.stride() if value.layout is _STRIDED else None, value.dtype))
        elif kind is list or kind is tuple:
            parts.append(signature(value, tensors, floats_matter))
        elif kind is float or kind is bool:  # they equal integers, but promote differently
            parts.append((kind, value if floats_matter or kind is bool else None))
        else:
            parts.append(None if isinstance(value, (torch._C.Generator, torch.UntypedStorage)) else value)
    return tuple(parts)


class _Fresh(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Input(NamedTuple):
    position: int


class Recipe:
    """How to build an op's result again from its input tensors."""

    __slots__ = ("_template", "call", "largest_elements", "makes_floats", "replayable", "written")

    def __init__(self, call_id: int, call: Call, traits: Traits, result: Any, inputs: Sequence[torch.Tensor]):
        self.call = call_id
        self.replayable = not (traits.aliases_input or traits.reads_host_values)
        self.written = [position for position, operand in enumerate(call.inputs) if operand.written]
        self.largest_elements = max((operand.elements for operand in call.outputs), default=0)
        self.makes_floats = any("float" in operand.dtype for operand in call.outputs)
        # The first position wins: in `x.add_(x)` it is the one that every later call returns.
        positions = {id(inputs[position]): position for position in reversed(self.written)}
        self._template = _template(result, positions)

    def replay(self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        """The result. Its tensors are also appended to `outputs`."""
        return _fill(self._template, inputs, outputs)


def _template(result: Any, input_positions: dict[int, int]) -> Any:
    if isinstance(result, _Tensor):
        if id(result) in input_positions:
            return _Input(input_positions[id(result)])
        return _Fresh(result.shape, result.stride(), result.dtype)
    if isinstance(result, (list, tuple)):
        members = [_template(member, input_positions) for member in result]
        return members if isinstance(result, list) else tuple(members)
    return result


def _fill(template: Any, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
    kind = type(template)
    if kind is _Fresh:
        tensor = _empty_strided(template.shape, template.strides, dtype=template.dtype, device=META)
    elif kind is _Input:
        tensor = inputs[template.position]
    elif kind is list or kind is tuple:
        return kind([_fill(member, inputs, outputs) for member in template])
    else:
        return template
    outputs.append(tensor)
    return tensor
