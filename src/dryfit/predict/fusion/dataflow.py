"""The compiler's view of some ops: values that are written once, and the nodes that make and read them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dryfit.records.graph import Call, Operand


@dataclass(eq=False, slots=True)
class Storage:
    """The memory that a value takes if it is ever written out."""

    size_bytes: int
    slot: int | None = None
    """Which of the recorded buffers it is. Without one it is the compiler's own."""
    saved: bool = False
    shared: bool = False
    """Several values take turns in it, each changing the last in place."""


@dataclass(eq=False, slots=True)
class Value:
    operand: Operand
    storage: Storage
    maker: "Node | None" = None
    kept: bool = False
    """Needed after its pass: returned, or saved for backward."""
    is_weight: bool = False
    is_given: bool = False
    """Handed to the compiled code, in a layout that the compiler did not choose."""

    @classmethod
    def like(cls, operand: Operand) -> "Value":
        return cls(operand, Storage(operand.elements * operand.element_bytes))

    @property
    def size_bytes(self) -> int:
        return self.storage.size_bytes


class Read(NamedTuple):
    value: Value
    share: float = 1
    """How much of the value is read."""
    in_order: bool = True
    """Each element is read where it was made, so one loop could do both."""

    def scattered(self, share: float = 1) -> "Read":
        return Read(self.value, self.share * min(share, 1), False)


class Kind(Enum):
    LIBRARY = auto()
    """A call that the compiler leaves as it is."""
    POINTWISE = auto()
    RANDOM = auto()
    WINDOW = auto()
    """Each output reads several neighbouring inputs."""
    REDUCTION = auto()
    CONCATENATION = auto()
    """Each input is written to its part of the output by a loop of its own."""
    SCATTER = auto()
    """Changes part of the value that it reads first, in place."""
    LISTS = auto()
    """A foreach operator."""


class Loop(NamedTuple):
    """``rows`` results, each from ``length`` elements."""

    rows: int
    length: int = 1
    along_memory: bool = True
    """A row's elements lie together, as in a layer norm and not in a batch norm."""

    @property
    def elements(self) -> int:
        return self.rows * self.length


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    call: Call
    """What a library node runs. For the others, the call that they are a part of."""
    origin: int
    """The recorded op that it came from, counted within the piece."""
    backward: bool
    reads: list[Read]
    outputs: list[Value]
    loop: Loop = field(default=Loop(1))
    steps: int = 1
    """Arithmetic operations for each element."""
    transcendental: bool = False
    recomputable: bool = False
    """On AOTAutograd's list of operators that are cheap to run again."""
    optional: bool = False
    """Wanted only by the backward pass, which could also work it out itself."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.maker = self

    def read(self, name: str) -> Read:
        """A library node's reads match its call's inputs."""
        return self.named(name)[0]

    def named(self, *names: str) -> list[Read]:
        return [read for read, operand in zip(self.reads, self.call.inputs, strict=True) if operand.name in names]


def users_of(nodes: Iterable[Node]) -> defaultdict[Value, list[Node]]:
    users: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(read.value for read in node.reads):
            users[value].append(node)
    return users


def without_dead_code(nodes: Sequence[Node]) -> list[Node]:
    """Library calls stay, since they may have effects that no output shows."""
    wanted: set[Value] = set()
    alive = []
    for node in reversed(nodes):
        if node.kind is Kind.LIBRARY or any(value.kept or value in wanted for value in node.outputs):
            wanted.update(read.value for read in node.reads)
            alive.append(node)
    return alive[::-1]


def dense(shape: Sequence[int], dtype: str = "float32", element_bytes: int = 4, name: str = "") -> Operand:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Operand(name, tuple(shape), strides, dtype, element_bytes)
