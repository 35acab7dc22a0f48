"""Write out one operator as the loops that it decomposes into."""

import math
from collections.abc import Hashable, Iterable, Sequence

from dryfit.predict.fusion.dataflow import Kind, Loop, Node, Read, Value, dense
from dryfit.predict.fusion.target import Target
from dryfit.records.graph import Operand

# unroll_reductions_threshold in torch/_inductor/config.py.
_UNROLLED_BELOW = 8


class Builder:
    """New nodes take their place, call and direction from ``source``, the library node that they replace."""

    source: Node

    def __init__(self, target: Target, channels_last: bool) -> None:
        self.target, self.channels_last = target, channels_last
        self.nodes: list[Node] = []
        self.shared: dict[Hashable, Read] = {}
        """Intermediate results that a later decomposition would work out again."""

    def add(
        self,
        kind: Kind,
        reads: Iterable[Read],
        result: Value | Operand,
        loop: Loop | None = None,
        *,
        steps: int = 1,
        transcendental: bool = False,
        recomputable: bool = False,
    ) -> Read:
        """``result`` is one of the operator's own outputs, or the shape and type of an intermediate."""
        value = result if isinstance(result, Value) else Value.like(result)
        source, loop = self.source, loop or Loop(value.operand.elements)
        place = source.call, source.origin, source.backward
        self.nodes.append(Node(kind, *place, list(reads), [value], loop, steps, transcendental, recomputable))
        return Read(value)

    def pointwise(
        self, reads: Iterable[Read], result: Value | Operand, steps: int = 1, *, transcendental: bool = False
    ) -> Read:
        return self.add(Kind.POINTWISE, reads, result, steps=steps, transcendental=transcendental, recomputable=True)

    def reduce(
        self,
        reads: Iterable[Read],
        loop: Loop,
        result: Value | None = None,
        steps: int = 1,
        *,
        transcendental: bool = False,
    ) -> Read:
        into = result or dense((loop.rows,))
        if loop.length < _UNROLLED_BELOW:
            unrolled = [read.scattered() for read in reads]
            return self.pointwise(unrolled, into, steps * max(loop.length, 1), transcendental=transcendental)
        return self.add(
            Kind.REDUCTION, reads, into, loop, steps=steps, transcendental=transcendental, recomputable=True
        )

    def loop_over(self, operand: Operand, axes: Iterable[int]) -> Loop:
        """The loop that reduces these axes of the operand."""
        rank = len(operand.shape)
        reduced = {axis % rank for axis in axes} if rank else set()
        length = math.prod(operand.shape[axis] for axis in reduced)
        order = [axis in reduced for axis in self._slowest_first(operand) if operand.shape[axis] > 1]
        return Loop(operand.elements // max(length, 1), length, order == sorted(order))

    def _slowest_first(self, operand: Operand) -> Sequence[int]:
        axes = range(len(operand.shape))
        if 0 in operand.strides:
            return axes
        order = sorted(axes, key=lambda axis: -operand.strides[axis])
        return (0, 2, 3, 1) if self.channels_last and order == [0, 1, 2, 3] else order


def in_fp32(operand: Operand) -> Operand:
    """Decompositions work in at least single precision."""
    return operand if operand.element_bytes >= 4 else dense(operand.shape)


def one_byte_each(operand: Operand, dtype: str = "bool") -> Operand:
    return dense(operand.shape, dtype, 1)
