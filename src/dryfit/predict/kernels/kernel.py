"""A kernel: arithmetic and memory traffic of one pattern. An operator is made of any number of them."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import Call, Operand


class Family(IntEnum):
    """Kernels that reach a like share of a device's peak."""

    ELEMENTWISE = 0
    STRIDED = auto()
    DROPOUT = auto()
    RANDOM = auto()
    REDUCTION = auto()
    BATCH_NORM = auto()
    INDEXING = auto()
    WINDOW = auto()
    NUMERICAL = auto()
    DEPTHWISE = auto()
    MATMUL = auto()
    RECURRENT = auto()
    """The products inside a recurrent layer, which cuDNN or oneDNN runs in place of BLAS."""
    CONVOLUTION = auto()
    WINOGRAD = auto()
    """A 3 by 3 convolution of stride 1, which plain GPU cores do with fewer multiplications."""
    FLASH_ATTENTION = auto()
    EFFICIENT_ATTENTION = auto()
    CUDNN_ATTENTION = auto()
    TRANSFER = auto()


ATTENTION = (Family.FLASH_ATTENTION, Family.EFFICIENT_ATTENTION, Family.CUDNN_ATTENTION)
CONVOLUTIONS = (Family.CONVOLUTION, Family.WINOGRAD)
TILED = (Family.MATMUL, Family.RECURRENT, *CONVOLUTIONS)
PRODUCTS = (*TILED, *ATTENTION)


class Gradient(IntEnum):
    """Libraries have other kernels for the backward passes of convolutions and attention."""

    NONE = 0
    OF_INPUT = auto()
    OF_WEIGHT = auto()


class Product(NamedTuple):
    """``batch`` times over, a ``rows`` by ``depth`` matrix times a ``depth`` by ``columns`` one."""

    rows: float
    columns: float
    depth: float
    batch: float = 1

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.columns * self.depth * self.batch

    @property
    def elements(self) -> float:
        return self.batch * (self.depth * (self.rows + self.columns) + self.rows * self.columns)


class Kernel(NamedTuple):
    """Every amount is for one launch."""

    family: Family
    dtype: str
    moved_bytes: float
    flops: float = 0
    launches: float = 1
    product: Product = Product(1, 1, 1)
    """The shape that a device cuts into tiles, for the families that multiply matrices."""
    relayout_bytes: float = 0
    """Tensors that must be copied into another layout and back before matrix units can take them."""
    alignment_bytes: int = 16
    """Every row of the matrices starts on a multiple of this. Fast tensor-core kernels need 16."""
    routine: Routine | None = None
    """What a GPU runs, if not the usual routine of the family."""
    elements: float = 0
    """How many a GPU's threads visit, if not half of those that are moved."""
    blocks: float = 0
    """For a routine that gives each row or channel to one block of threads, how many there are."""
    cold_bytes: float = 0
    """The traffic that no recent kernel has left in a cache, such as weights."""
    padding: float = 1
    """How much deeper a product gets when its channels are rounded up to what tensor cores load."""
    gradient: Gradient = Gradient.NONE
    is_unmeasured: bool = False
    """Nothing like it was in the fit, so its time is a rough guess."""
    prefers_cudnn: bool = False
    """torch runs this attention with cuDNN, on the GPUs where that is faster."""


Rule = Callable[[Call], Sequence[Kernel]]


def aten(names: str, rule: Rule) -> dict[str, Rule]:
    """Give one rule to several ATen operators. In-place forms share the rule of the plain one."""
    return {f"aten.{name}": rule for name in names.split()}


def argument(call: Call, name: str) -> Operand:
    return {operand.name: operand for operand in call.inputs}[name]


def total_bytes(operands: Sequence[Operand]) -> int:
    return sum(operand.distinct_bytes for operand in operands)


def read_bytes(call: Call) -> int:
    return total_bytes([operand for operand in call.inputs if operand.name != "out"])


def written_bytes(call: Call) -> int:
    """In-place operators either return what they changed or return nothing, so the two are never added."""
    return max(total_bytes(call.outputs), total_bytes([operand for operand in call.inputs if operand.written]))


def largest(call: Call) -> Operand:
    return max(call.inputs + call.outputs, key=lambda operand: operand.elements)


def is_channels_last(image: Operand) -> bool:
    return len(image.shape) > 3 and image.strides[1] == 1 < image.shape[1]


def sweep(
    call: Call,
    family: Family,
    flops_per_element: float = 1,
    reads: float = 1,
    launches: int = 1,
    routine: Routine | None = None,
) -> Kernel:
    """Pass over the inputs ``reads`` times and write the outputs once, spread over ``launches`` kernels."""
    widest = largest(call)
    moved_bytes = (reads * read_bytes(call) + written_bytes(call)) / launches
    elements = widest.elements / launches
    flops = flops_per_element * elements
    return Kernel(family, widest.dtype, moved_bytes, flops, launches, routine=routine, elements=elements)


def sweeping(
    family: Family, flops_per_element: float = 1, reads: float = 1, launches: int = 1, routine: Routine | None = None
) -> Rule:
    return lambda call: [sweep(call, family, flops_per_element, reads, launches, routine)]


def multiply(product: Product, like: Operand, family: Family = Family.MATMUL, launches: float = 1) -> Kernel:
    """A matrix product whose three matrices all have the type of ``like``."""
    return Kernel(family, like.dtype, product.elements * like.element_bytes, product.flops, launches, product)
