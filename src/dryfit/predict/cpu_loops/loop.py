"""A loop: so many operations of one kind of code. On a CPU an operator is made of a few, run one after another."""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

from dryfit.records.graph import Call, Operand

# at::internal::GRAIN_SIZE: ATen gives a thread no fewer elements than this.
GRAIN = 32_768
PAGE_BYTES = 4096
# DEFAULT_MMAP_THRESHOLD_MAX: glibc maps larger blocks afresh every time, and unmaps them when they are freed.
MMAP_THRESHOLD_BYTES = 32 << 20


class Code(IntEnum):
    """Each has one constant in ``data/cpu.toml``, under its name, which also says what one operation is."""

    BLAS = 0
    CONVOLUTION = auto()
    RECURRENT = auto()
    ARITHMETIC = auto()
    TRANSCENDENTAL = auto()
    VECTOR_MATH = auto()
    ROOT = auto()
    THIN_PRODUCT = auto()
    NORM = auto()
    PACKING = auto()
    IMAGE_REORDER = auto()
    WEIGHT_REORDER = auto()
    DEPTHWISE = auto()
    SCALAR = auto()
    ROW = auto()
    LIBM = auto()
    RANDOM = auto()
    STATISTICS = auto()
    MAXIMUM_TAP = auto()
    TAP = auto()
    COMPARISON = auto()
    ATEN_SETUP = auto()
    BLAS_SETUP = auto()
    MATMUL_SETUP = auto()
    ONEDNN_SETUP = auto()
    PAGE_FAULT = auto()


class Loop(NamedTuple):
    code: Code
    operations: float
    tasks: float = 1
    """The most threads that can share it."""
    moved_bytes: float = 0
    forks: float = 0
    """How often it starts its threads. Zero if it runs within another loop's."""
    dtype: str = "float32"
    """Only matrix code goes by it."""

    def times(self, count: float) -> "Loop":
        work = count * self.operations, self.tasks, count * self.moved_bytes, count * self.forks
        return Loop(self.code, *work, self.dtype)


Rule = Callable[[Call], list[Loop]]


def aten(names: str, rule: Rule) -> dict[str, Rule]:
    """In-place forms share the rule of the plain one."""
    return dict.fromkeys((f"aten.{name}" for name in names.split()), rule)


def sweep(code: Code, elements: float, moved_bytes: float, passes: float = 1, tasks: float | None = None) -> Loop:
    """``passes`` operations on each element. Unless ``tasks`` says otherwise, a thread gets a grain at least."""
    return Loop(code, passes * elements, math.ceil(elements / GRAIN) if tasks is None else tasks, moved_bytes, 1)


def stream(tensor: Operand, visits: int) -> Loop:
    """A fill visits each element once, and a copy twice."""
    return sweep(Code.ARITHMETIC, tensor.elements, visits * tensor.elements * tensor.element_bytes)


def setup(count: float = 1) -> Loop:
    """Operators that this one calls, each through the dispatcher."""
    return Loop(Code.ATEN_SETUP, count)


def fresh_pages(*sizes_bytes: float) -> list[Loop]:
    """The first touch of blocks that are too large for malloc to recycle."""
    pages = sum(size for size in sizes_bytes if size >= MMAP_THRESHOLD_BYTES) / PAGE_BYTES
    return [Loop(Code.PAGE_FAULT, pages, math.inf)] if pages else []


def named(call: Call) -> dict[str, Operand]:
    return {operand.name: operand for operand in call.inputs}


def widest(call: Call) -> Operand:
    return max(call.outputs + call.inputs, key=lambda operand: operand.elements)


def traffic_bytes(call: Call) -> int:
    """Each operand once. An in-place operator writes to the lines that it has just read, which is all but free."""
    operands = call.inputs if is_in_place(call) else call.inputs + call.outputs
    return sum(operand.distinct_bytes for operand in operands)


def is_in_place(call: Call) -> bool:
    return call.name.endswith("_")


def is_channels_last(image: Operand) -> bool:
    return len(image.shape) > 3 and image.strides[1] == 1 < image.strides[-1]
