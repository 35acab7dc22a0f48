"""Count a packed weight's parameters, and its scales as weights. Both hide from `Module.parameters`."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from dryfit.capture.pytorch.blocks import block_of
from dryfit.capture.pytorch.models import Models


def follow(models: Models) -> None:
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def count() -> None:
        alive = models.alive()
        if all(model in seen for model in alive):
            return
        seen.update(alive)
        weights = {id(weight): weight for model in alive for weight in model.parameters()}.values()
        for block in filter(None, (block_of(scale) for weight in weights for scale in _scales(weight))):
            block.trace.allocations[block.buffer].kind = "weight"
        shapes = (getattr(getattr(weight, "quant_state", None), "shape", weight.shape) for weight in weights)
        models.parameters = max(models.parameters, sum(map(math.prod, shapes)))

    models.on_work.append(count)


def _scales(owner: Any) -> Iterator[Tensor]:
    for name, value in vars(owner).items():
        if isinstance(value, Tensor):
            yield value
        elif value is not None and name in ("quant_state", "state2"):
            yield from _scales(value)
