"""Which buffers the compiled code has to itself, and how long each lives once the ops have changed."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dryfit.predict.fusion.lifting import Slot
from dryfit.predict.fusion.operators import carries_data
from dryfit.predict.fusion.regions import Piece, Stretch
from dryfit.records.graph import Buffer, BufferKind, Graph, Op

Integers = NDArray[np.intp]
_OUTSIDE = -1
_LASTING = ("weight", "gradient", "optimizer")


def _uses(ops: Sequence[Op]) -> tuple[Integers, Integers]:
    """The index of the op and the buffer, for every operand."""
    operands = [op.inputs + op.outputs for op in ops]
    counts = np.fromiter(map(len, operands), np.intp, len(operands))
    return np.repeat(np.arange(len(ops)), counts), np.fromiter(chain.from_iterable(operands), np.intp)


def _extremes(labels: Integers, buffers: Integers, count: int) -> tuple[Integers, Integers]:
    """The least and the greatest label of each buffer's uses. For a buffer with none, the least is the greater."""
    least, greatest = np.full(count, np.iinfo(np.intp).max), np.full(count, _OUTSIDE - 1)
    np.minimum.at(least, buffers, labels)
    np.maximum.at(greatest, buffers, labels)
    return least, greatest


class Lifetimes:
    """Arrays have an entry for each buffer, and a last one that stands for tensors in ordinary host memory."""

    def __init__(self, graph: Graph, stretches: Sequence[Stretch], pieces: Sequence[Piece]) -> None:
        self._graph = graph
        buffers = (*graph.buffers, Buffer(0, 0, len(graph.ops) + 1, "input"))
        self._born = np.array([each.allocated_at for each in buffers], np.intp)
        self._freed = np.array([each.freed_at for each in buffers], np.intp)
        region_at, piece_at = np.full((2, len(graph.ops) + 1), _OUTSIDE)
        for stretch in stretches:
            region_at[stretch.start : stretch.stop] = stretch.pieces[0].region
        for index, piece in enumerate(pieces):
            piece_at[piece.forward + piece.backward] = index
        is_kernel = list(map(carries_data, graph.calls))
        kernels = np.array([at for at, op in enumerate(graph.ops) if is_kernel[op.call]], np.intp)
        user, used = _uses([graph.ops[at] for at in kernels.tolist()])
        # Accumulations lie inside a stretch, but belong to no piece.
        using_region = np.where(piece_at == _OUTSIDE, _OUTSIDE, region_at)
        first_region, last_region = _extremes(using_region[kernels[user]], used, len(buffers))
        first_piece, last_piece = _extremes(piece_at[kernels[user]], used, len(buffers))

        home = self._home = region_at[self._born]
        is_weight = np.array([each.kind == "weight" for each in buffers])
        home[is_weight] = home[-1] = _OUTSIDE
        cached = self._cached_casts(pieces, len(buffers))
        lasting = np.array([each.kind in _LASTING for each in buffers])
        let_go = (region_at[self._freed - 1] == home) | cached
        self._private = (home != _OUTSIDE) & (first_region >= home) & (last_region <= home) & let_go & ~lasting
        self._returned = np.isin(self._freed, [each.stop for each in stretches if not each.backward]) & ~cached
        escapes = ~self._private | (first_piece < last_piece)
        # One number for each buffer, so that pieces are quick to compare.
        flags = is_weight | (home == _OUTSIDE) << 1 | escapes << 2 | self._returned << 3
        self.traits: list[int] = (np.array([each.size_bytes for each in buffers]) << 4 | flags).tolist()

    @staticmethod
    def slot(traits: int) -> Slot:
        return Slot(traits >> 4, *(bool(traits >> bit & 1) for bit in range(4)))

    def _cached_casts(self, pieces: Sequence[Piece], count: int) -> NDArray[np.bool_]:
        """Autocast holds its copies of the weights until it ends. Compiled code casts them itself."""
        graph, cached = self._graph, np.zeros(count, np.bool_)
        casts = {index for index, call in enumerate(graph.calls) if call.name == "aten._to_copy"}
        ops = (op for piece in pieces for op in map(graph.ops.__getitem__, piece.forward) if op.call in casts)
        cached[[op.outputs[0] for op in ops if graph.buffers[op.inputs[0]].kind == "weight"]] = True
        return cached

    def buffers(
        self, ops: Sequence[Op], moved: Integers, added: Sequence[tuple[int, BufferKind]]
    ) -> tuple[Buffer, ...]:
        """``moved`` gives the new position of each old one, and the end of its stretch for one inside a stretch."""
        old = self._graph.buffers
        user, used = _uses(ops)
        first, last = (each[:-1] for each in _extremes(user, used, len(old) + len(added) + 1))
        is_used = first <= last

        def extended(column: NDArray[Any], value: int) -> NDArray[Any]:
            return np.append(column[:-1], np.full(len(added), value, column.dtype))

        private = extended(self._private, True)
        held = ~private | (extended(self._returned, False) & is_used)
        freed = np.maximum(moved[extended(self._freed, 0)] * held, (last + 1) * is_used)
        born = np.minimum(np.minimum(moved[extended(self._born, len(moved) - 1)], freed), first)
        born = np.where(is_used & (extended(self._home, 0) != _OUTSIDE), first, born)
        sizes = [each.size_bytes for each in old] + [size for size, _ in added]
        kinds = [each.kind for each in old] + [kind for _, kind in added]
        on_host = [each.on_host for each in old] + [False] * len(added)
        return tuple(map(Buffer, sizes, born.tolist(), freed.tolist(), kinds, on_host))
