"""The copies that an operator makes, unseen by a dry run, of operands that are not laid out as it needs."""

from collections.abc import Iterable

from dryfit.predict.kernels.kernel import Family, Kernel
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Operand


def dense_copies(operands: Iterable[Operand], *, channels_last: bool = False) -> list[Kernel]:
    """A kernel for each operand that ``contiguous`` would not return as it is."""
    found = ((operand, _routine(operand, channels_last)) for operand in operands)
    return [
        Kernel(Family.STRIDED, each.dtype, each.distinct_bytes + each.elements * each.element_bytes, routine=routine)
        for each, routine in found
        if routine
    ]


def _routine(operand: Operand, channels_last: bool) -> Routine | None:
    axes = list(zip(operand.shape, operand.strides, strict=True))
    if channels_last:
        axes = [*axes[:1], *axes[2:], *axes[1:2]]
    dense_stride = 1
    for size, stride in reversed(axes):
        if size > 1 and stride != dense_stride:
            return Routine.TRANSPOSING if dense_stride == 1 and stride else Routine.INDEXED
        dense_stride *= size
    return None
