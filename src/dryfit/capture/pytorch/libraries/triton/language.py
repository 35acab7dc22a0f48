"""What the functions of `triton.language` do to tiles, and the loads, stores and products that they stand for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dryfit.capture.pytorch.libraries.triton.tiles import UNKNOWN, Tile, combine, typical

LOOPS = ("range", "static_range")
_REDUCTIONS = ("sum", "max", "min", "argmax", "argmin", "reduce", "xor_sum")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "cdiv": lambda top, bottom: -(-top // bottom),
    "maximum": max,
    "minimum": min,
    "next_power_of_2": lambda size: 1 << (size - 1).bit_length(),
    "where": lambda condition, chosen, other: chosen if condition else other,
}
_KEEP_VALUE = ("to", "cast", "constexpr", "multiple_of", "max_contiguous", "max_constancy", "advance")
_POSITION_OF_BLOCK_SHAPE = {"make_block_ptr": 4, "make_tensor_descriptor": 3}


@dataclass
class Effects:
    """Of one launch."""

    grid: Sequence[int]
    loaded: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    multiply_adds: float = 0.0
    repeats: float = 1.0
    """How often one program runs the statement that is being read."""
    repeats_are_known: bool = True
    products_are_known: bool = True

    def call(self, name: str, args: list[Any], options: dict[str, Any]) -> Any:
        """A method's receiver comes first in `args`."""

        def given(position: int, keyword: str) -> Any:
            return args[position] if position < len(args) else options.get(keyword)

        first = next(iter([*args, *options.values()]), None)
        tile = first if isinstance(first, Tile) else UNKNOWN
        if name in ("load", "store") or name.startswith("atomic_"):
            return self._access(name, tile)
        if name in ("dot", "dot_scaled"):
            return self._multiply(tile, given(1, "other") if name == "dot" else given(3, "rhs"))
        if name in ("program_id", "num_programs"):
            programs = self.grid[first] if isinstance(first, int) and first < len(self.grid) else 1
            return programs if name == "num_programs" else Tile(typical=(programs - 1) / 2)
        if name in _POSITION_OF_BLOCK_SHAPE:
            return tile.reshaped(given(_POSITION_OF_BLOCK_SHAPE[name], "block_shape"))
        if name in _REDUCTIONS:
            return tile.reduced(given(1, "axis"), options.get("keep_dims"))
        if name in _ARITHMETIC:
            return combine(_ARITHMETIC[name], args)
        return first if name in _KEEP_VALUE else _shaped(name, tile, given, args)

    def _access(self, name: str, address: Tile) -> Tile:
        if name != "store":
            self.loaded |= address.points_into
        if name != "load":
            self.stored |= address.points_into
        return Tile(address.shape)

    def _multiply(self, left: Tile, right: Any) -> Tile:
        if not isinstance(right, Tile) or min(len(left.shape), len(right.shape)) < 2:
            self.products_are_known = False
            return UNKNOWN
        self.products_are_known &= self.repeats_are_known
        self.multiply_adds += math.prod(self.grid) * self.repeats * math.prod(left.shape) * right.shape[-1]
        return Tile((*left.shape[:-1], right.shape[-1]))


def _shaped(name: str, tile: Tile, given: Callable[[int, str], Any], args: list[Any]) -> Any:
    match name:
        case "arange":
            return UNKNOWN.reshaped([combine(lambda start, end: end - start, [given(0, "start"), given(1, "end")])])
        case "zeros" | "full":
            return UNKNOWN.reshaped(given(0, "shape"))
        case "trans" | "permute":
            return tile.reshaped((*tile.shape[:-2], *tile.shape[-2:][::-1]))
        case "reshape" | "view" | "broadcast_to":
            return tile.reshaped(args[1:] if isinstance(given(1, "shape"), int) else given(1, "shape"))
        case "expand_dims" if isinstance(axis := given(1, "axis"), int):
            return tile.indexed((*[slice(None)] * (axis % (len(tile.shape) + 1)), None))
    return combine(None, args)


def trips(bounds: Sequence[Any]) -> tuple[float, Tile] | None:
    """How often a loop over `range(*bounds)` runs, and its counter. None if that depends on data."""
    known = [typical(bound) for bound in bounds]
    if not known or not all(isinstance(bound, (int, float)) for bound in known):
        return None
    start, stop, step = (0, *known, 1) if len(known) == 1 else (*known, 1)[:3]
    count = max((stop - start) / (step or 1), 0)
    # Bounds that differ between programs give a mean, which need not be whole.
    count = count if any(isinstance(bound, Tile) and bound.typical != 0 for bound in bounds) else math.ceil(count)
    return count, Tile(typical=start + step * max(count - 1, 0) / 2)
