"""The values inside a Triton kernel, as far as its cost depends on them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tile:
    """A value that is known only when the kernel runs. What is known earlier is a plain Python value."""

    shape: tuple[int, ...] = ()
    points_into: frozenset[str] = frozenset()
    """The kernel's arguments that this is an address in."""
    typical: float | None = None
    """Its value in the middle program, halfway through each loop."""

    def reshaped(self, shape: Any) -> "Tile":
        is_known = isinstance(shape, (tuple, list)) and all(isinstance(size, int) for size in shape)
        return replace(self, shape=tuple(shape) if is_known else ())

    def indexed(self, index: Any) -> "Tile":
        """Triton's only indexing adds axes: `x[:, None]`."""
        sizes = iter(self.shape)
        axes = index if isinstance(index, tuple) else (index,)
        return self.reshaped([*(1 if axis is None else next(sizes, 1) for axis in axes), *sizes])

    def reduced(self, axis: Any, keeps_axis: Any) -> "Tile":
        if not isinstance(axis, int) or not self.shape:
            return UNKNOWN
        at = axis % len(self.shape)
        return Tile((*self.shape[:at], *([1] if keeps_axis is True else []), *self.shape[at + 1 :]))


UNKNOWN = Tile()


def typical(value: Any) -> Any:
    return value.typical if isinstance(value, Tile) else value


def combine(function: Callable[..., Any] | None, operands: Sequence[Any]) -> Any:
    """The result of an elementwise function, or of one that is not known."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    result, shape = None, max((tile.shape for tile in tiles), key=len, default=())
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
        if function and not any(tile.typical is None for tile in tiles):
            result = function(*map(typical, operands))
            if not tiles:
                return result
    return Tile(shape, frozenset().union(*(tile.points_into for tile in tiles)), result)


def either(first: Any, second: Any) -> Any:
    """A value that depends on which branch ran."""
    if first is second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(map(either, first, second))
    return combine(lambda chosen, _other: chosen, [first, second, Tile(typical=0)])
