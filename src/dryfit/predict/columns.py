"""A graph's ops and buffers as arrays. Each is made once, even for graphs that share only their ops."""

import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dryfit.predict.memo import by_identity
from dryfit.records.graph import Buffer, BufferKind, Op

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_FAR = 1 << 62


def _array(numbers: Sequence[int]) -> Integers:
    """Twice as quick as any of numpy's own ways in."""
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)


class OpColumns:
    """A use is one operand of one op. Uses are in the order of the ops, with inputs before outputs."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops

    @cached_property
    def call(self) -> Integers:
        return _array([op.call for op in self._ops])

    @cached_property
    def scope(self) -> Integers:
        return _array([op.scope for op in self._ops])

    @cached_property
    def operands(self) -> list[tuple[int, ...]]:
        """The buffers of each op."""
        return [op.inputs + op.outputs for op in self._ops]

    @cached_property
    def user(self) -> Integers:
        """The position of each use's op."""
        return np.repeat(np.arange(len(self._ops)), _array([*map(len, self.operands)]))

    @cached_property
    def used(self) -> Integers:
        """The buffer of each use."""
        return _array([*chain.from_iterable(self.operands)])

    def of_calls(self, chosen: Iterable[bool]) -> Mask:
        """For each op, from an entry for each call."""
        return np.fromiter(chosen, np.bool_)[self.call]

    def of_scopes(self, chosen: Iterable[bool]) -> Mask:
        """For each op, from an entry for each scope."""
        return np.fromiter(chosen, np.bool_)[self.scope]


class BufferColumns:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers

    @cached_property
    def size_bytes(self) -> Integers:
        return _array([each.size_bytes for each in self._buffers])

    @cached_property
    def allocated_at(self) -> Integers:
        return _array([each.allocated_at for each in self._buffers])

    @cached_property
    def freed_at(self) -> Integers:
        return _array([each.freed_at for each in self._buffers])

    @cached_property
    def kind(self) -> list[BufferKind]:
        return [each.kind for each in self._buffers]

    @cached_property
    def on_host(self) -> Mask:
        return np.frombuffer(bytes([each.on_host for each in self._buffers]), np.bool_)

    def with_sizes(self, size_bytes: Integers) -> tuple[Buffer, ...]:
        return buffers_from(size_bytes, self.allocated_at, self.freed_at, self.kind, self.on_host)


@by_identity(128)
def op_columns(ops: tuple[Op, ...]) -> OpColumns:
    return OpColumns(ops)


@by_identity(128)
def buffer_columns(buffers: tuple[Buffer, ...]) -> BufferColumns:
    return BufferColumns(buffers)


def buffers_from(
    size_bytes: Integers, allocated_at: Integers, freed_at: Integers, kind: list[BufferKind], on_host: Mask
) -> tuple[Buffer, ...]:
    """The columns are kept, so that they need not be read back."""
    buffers = tuple(map(Buffer, size_bytes.tolist(), allocated_at.tolist(), freed_at.tolist(), kind, on_host.tolist()))
    kept = buffer_columns(buffers)
    kept.size_bytes, kept.allocated_at, kept.freed_at = size_bytes, allocated_at, freed_at
    kept.kind, kept.on_host = kind, on_host
    return buffers


def extremes(labels: Integers, buffers: Integers, count: int) -> tuple[Integers, Integers]:
    """The least and the greatest label of each buffer's uses. For a buffer with none, the least is the greater."""
    least, greatest = np.full(count, _FAR), np.full(count, -_FAR)
    np.minimum.at(least, buffers, labels)
    np.maximum.at(greatest, buffers, labels)
    return least, greatest
