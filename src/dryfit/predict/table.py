"""The kernels of a graph's distinct calls, as arrays, so that a device costs them all at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dryfit.predict.kernels.kernel import Family, Kernel
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.kernels.rules import kernels_by_bytes, modelled_kernels
from dryfit.predict.memo import by_identity
from dryfit.records.graph import Call, Graph

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

PRECISIONS = ("fp32", "fp64", "fp16", "bf16", "fp8", "int8")
ELEMENT_BYTES = (4, 8, 2, 2, 1, 1)
_PRECISION_OF = {"float64": "fp64", "complex128": "fp64", "float16": "fp16", "bfloat16": "bf16", "int8": "int8"}
# DEFAULT_MMAP_THRESHOLD_MAX: glibc maps larger blocks afresh every time.
_MMAP_THRESHOLD_BYTES = 32 << 20
_COLUMNS, _LABELS = 21, 7
_USUAL_ROUTINES = {
    Family.ELEMENTWISE: Routine.VECTORISED,
    Family.STRIDED: Routine.TRANSPOSING,
    Family.DROPOUT: Routine.RANDOM,
    Family.RANDOM: Routine.RANDOM,
    Family.REDUCTION: Routine.ROW_REDUCTION,
    Family.BATCH_NORM: Routine.BATCH_NORM,
    Family.INDEXING: Routine.GATHER,
    Family.WINDOW: Routine.WINDOW,
    Family.NUMERICAL: Routine.NUMERICAL,
    Family.DEPTHWISE: Routine.TORCH_DEPTHWISE,
}


def _precision_index(dtype: str) -> int:
    """Other integers, booleans and complex64 go at the rate of fp32."""
    return PRECISIONS.index("fp8" if dtype.startswith("float8") else _PRECISION_OF.get(dtype, "fp32"))


class KernelCosts(NamedTuple):
    """The seconds of each kernel in a table, over all its launches, by where they go."""

    launch: Floats
    compute: Floats
    memory: Floats

    @property
    def seconds(self) -> Floats:
        return self.launch + self.compute + self.memory

    @classmethod
    def overlapping(cls, launch: Floats, compute: Floats, memory: Floats) -> "KernelCosts":
        """Arithmetic and traffic overlap, but imperfectly. The longer of the two is charged for both."""
        busy = np.hypot(compute, memory)
        return cls(launch, busy * (compute > memory), busy * (compute <= memory))


@dataclass(frozen=True)
class KernelTable:
    """A row for each kernel. Columns without a note are the fields of ``Kernel`` and ``Product``."""

    calls: int
    unmodelled: tuple[str, ...]
    call: Indices
    """The call that the kernel belongs to."""
    family: Indices
    precision: Indices
    """Into ``PRECISIONS``."""
    routine: Indices
    gradient: Indices
    prefers_cudnn: Indices
    is_unmeasured: Indices
    moved_bytes: Floats
    flops: Floats
    launches: Floats
    rows: Floats
    columns: Floats
    depth: Floats
    batch: Floats
    relayout_bytes: Floats
    alignment_bytes: Floats
    elements: Floats
    blocks: Floats
    cold_bytes: Floats
    padding: Floats
    fresh_bytes: Floats
    """On a call's first kernel: its new outputs that are too large for malloc to recycle."""

    _masks: dict[tuple[Family, ...], Mask] = field(default_factory=dict, init=False)
    _parts: dict[tuple[Family, ...], "KernelTable"] = field(default_factory=dict, init=False)

    def per_call(self, amounts: Floats | Mask) -> Floats:
        return np.bincount(self.call, amounts, self.calls).astype(np.float64)

    def among(self, *families: Family) -> Mask:
        """Shared between callers, so not to be changed."""
        if families not in self._masks:
            self._masks[families] = np.array([family in families for family in Family])[self.family]
        return self._masks[families]

    def only(self, *families: Family) -> "KernelTable":
        if families not in self._parts:
            columns = (getattr(self, each.name)[self.among(*families)] for each in fields(self)[2 : 2 + _COLUMNS])
            self._parts[families] = KernelTable(self.calls, self.unmodelled, *columns)
        return self._parts[families]

    def has_precision(self, precision: str) -> Mask:
        return np.equal(self.precision, PRECISIONS.index(precision))


@by_identity(64)
def kernel_table(graph: Graph) -> KernelTable:
    return tabulate(graph.calls)


def tabulate(calls: Sequence[Call]) -> KernelTable:
    found = [_rows(call) for call in calls]
    unmodelled = {call.name for call, (_, modelled) in zip(calls, found, strict=True) if not modelled}
    rows = [(index, *row) for index, (rows, _) in enumerate(found) for row in rows]
    columns = np.array(rows, np.float64).reshape(-1, _COLUMNS).T.copy()
    return KernelTable(len(calls), tuple(sorted(unmodelled)), *columns[:_LABELS].astype(np.intp), *columns[_LABELS:])


# An edited graph keeps most of its calls.
@by_identity(32_768)
def _rows(call: Call) -> tuple[list[tuple[float, ...]], bool]:
    """And whether a rule knows the call."""
    modelled = modelled_kernels(call)
    kernels = kernels_by_bytes(call) if modelled is None else modelled
    return [_row(each, 0 if at else _fresh_bytes(call)) for at, each in enumerate(kernels)], modelled is not None


def _row(kernel: Kernel, fresh_bytes: int) -> tuple[float, ...]:
    precision = _precision_index(kernel.dtype)
    routine = _USUAL_ROUTINES.get(kernel.family, Routine.PRODUCT) if kernel.routine is None else kernel.routine
    elements = kernel.elements or kernel.moved_bytes / ELEMENT_BYTES[precision] / 2
    labels = kernel.family, precision, routine, kernel.gradient, kernel.prefers_cudnn, kernel.is_unmeasured
    work = kernel.moved_bytes, kernel.flops, kernel.launches, *kernel.product
    layout = kernel.relayout_bytes, kernel.alignment_bytes
    return *labels, *work, *layout, elements, kernel.blocks, kernel.cold_bytes, kernel.padding, fresh_bytes


def _fresh_bytes(call: Call) -> int:
    if call.name.endswith("_"):
        return 0
    sizes = (output.elements * output.element_bytes for output in call.outputs)
    return sum(size for size in sizes if size >= _MMAP_THRESHOLD_BYTES)
