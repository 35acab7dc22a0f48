"""Record one launch: the tensors that the kernel's source loads and stores, and the work in its products."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.launches import launch
from dryfit.capture.pytorch.libraries.triton import reader
from dryfit.capture.pytorch.libraries.triton.language import Effects
from dryfit.capture.pytorch.libraries.triton.tiles import Tile


def record(function: Callable[..., Any], grid: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    device.require("A Triton kernel")
    arguments = reader.arguments_of(function, args, options)
    # A descriptor, or a tensor read as another type, has the real one as its `base`.
    bases = {name: getattr(value, "base", value) for name, value in arguments.items()}
    tensors = {name: base for name, base in bases.items() if isinstance(base, Tensor)}
    inside = tuple((name, _inside(name, value, name in tensors)) for name, value in arguments.items())
    effects = _effects(function, tuple(map(int, grid(arguments) if callable(grid) else grid)), inside)
    _state_guesses(function.__name__, effects)
    loaded, stored = (effects.loaded, effects.stored) if effects.stored else (set(tensors), set(tensors))
    read, updated, overwritten = [
        [tensor for name, tensor in tensors.items() if name in names]
        for names in (loaded - stored, loaded & stored, stored - loaded)
    ]
    largest_written = max((tensors[name].numel() for name in stored), default=0)
    launch(function.__name__, read, updated, overwritten, effects.multiply_adds / max(largest_written, 1))


def _inside(name: str, value: Any, is_tensor: bool) -> Any:
    """Floats, such as a learning rate, decide nothing about the cost and may differ in every launch."""
    if is_tensor:
        return Tile(tuple(getattr(value, "block_shape", ())), frozenset({name}))
    if isinstance(value, (list, tuple)):
        return tuple(_inside(name, member, False) for member in value)
    return Tile() if isinstance(value, float) else value


@functools.lru_cache(4096)
def _effects(function: Callable[..., Any], grid: tuple[int, ...], arguments: tuple[tuple[str, Any], ...]) -> Effects:
    effects = Effects(grid)
    reader.read(function, dict(arguments), effects)
    return effects


def _state_guesses(kernel: str, effects: Effects) -> None:
    device.guesses.add("Triton kernels are taken to pass once over each tensor that their source loads or stores")
    if not effects.stored:
        device.guesses.add(f"no store was found in the Triton kernel {kernel}, so it is taken to write all its tensors")
    if not effects.products_are_known:
        device.guesses.add(f"the products in the Triton kernel {kernel} depend on data, and may take much longer")
