"""Which buffers the compiled code has to itself, and how long each lives once the ops have changed."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dryfit.predict.columns import Integers, Mask, buffer_columns, buffers_from, extremes, op_columns
from dryfit.predict.fusion.lifting import Slot
from dryfit.predict.fusion.operators import carries_data
from dryfit.predict.fusion.regions import Piece, Stretch
from dryfit.records.graph import Buffer, BufferKind, Graph, Op

_OUTSIDE = -1
_PASSING, _LASTING, _WEIGHT = range(3)
_STANDING = {"weight": _WEIGHT, "gradient": _LASTING, "optimizer": _LASTING}


class Lifetimes:
    """Arrays have an entry for each buffer, and a last one that stands for tensors in ordinary host memory."""

    def __init__(self, graph: Graph, stretches: Sequence[Stretch], pieces: Sequence[Piece]) -> None:
        self._graph = graph
        ops, buffers, count = op_columns(graph.ops), buffer_columns(graph.buffers), len(graph.buffers) + 1
        self._born, self._freed = np.append(buffers.allocated_at, 0), np.append(buffers.freed_at, len(graph.ops) + 1)
        region_at, piece_at = np.full((2, len(graph.ops) + 1), _OUTSIDE)
        for stretch in stretches:
            region_at[stretch.start : stretch.stop] = stretch.pieces[0].region
        for index, piece in enumerate(pieces):
            piece_at[piece.forward + piece.backward] = index
        by_kernel = ops.of_calls(map(carries_data, graph.calls))[ops.user]
        user, used = ops.user[by_kernel], ops.used[by_kernel]
        # Accumulations lie inside a stretch, but belong to no piece.
        using_region = np.where(piece_at == _OUTSIDE, _OUTSIDE, region_at)
        first_region, last_region = extremes(using_region[user], used, count)
        first_piece, last_piece = extremes(piece_at[user], used, count)

        home = self._home = region_at[self._born]
        kind = np.fromiter(map(_STANDING.get, (*buffers.kind, "input"), repeat(_PASSING)), np.int8, count)
        is_weight, lasting = kind == _WEIGHT, kind != _PASSING
        home[is_weight] = home[-1] = _OUTSIDE
        cached = self._cached_casts(pieces, is_weight)
        let_go = (region_at[self._freed - 1] == home) | cached
        self._private = (home != _OUTSIDE) & (first_region >= home) & (last_region <= home) & let_go & ~lasting
        self._returned = np.isin(self._freed, [each.stop for each in stretches if not each.backward]) & ~cached
        escapes = ~self._private | (first_piece < last_piece)
        # One number for each buffer, so that pieces are quick to compare.
        flags = is_weight | (home == _OUTSIDE) << 1 | escapes << 2 | self._returned << 3
        self.traits: list[int] = (np.append(buffers.size_bytes, 0) << 4 | flags).tolist()

    @staticmethod
    def slot(traits: int) -> Slot:
        return Slot(traits >> 4, *(bool(traits >> bit & 1) for bit in range(4)))

    def _cached_casts(self, pieces: Sequence[Piece], is_weight: Mask) -> Mask:
        """Autocast holds its copies of the weights until it ends. Compiled code casts them itself."""
        graph, cached = self._graph, np.zeros_like(is_weight)
        forward = np.fromiter(chain.from_iterable(piece.forward for piece in pieces), np.int64)
        is_cast = op_columns(graph.ops).of_calls(call.name == "aten._to_copy" for call in graph.calls)
        casts = map(graph.ops.__getitem__, forward[is_cast[forward]].tolist())
        cached[[op.outputs[0] for op in casts if is_weight[op.inputs[0]]]] = True
        return cached

    def buffers(
        self, ops: tuple[Op, ...], moved: Integers, added: Sequence[tuple[int, BufferKind]]
    ) -> tuple[Buffer, ...]:
        """``moved`` gives the new position of each old one, and the end of its stretch for one inside a stretch."""
        old, uses = buffer_columns(self._graph.buffers), op_columns(ops)
        first, last = (each[:-1] for each in extremes(uses.user, uses.used, len(old.kind) + len(added) + 1))
        is_used = first <= last

        def extended(column: NDArray[Any], value: int) -> NDArray[Any]:
            return np.append(column[:-1], np.full(len(added), value, column.dtype))

        private = extended(self._private, True)
        held = ~private | (extended(self._returned, False) & is_used)
        freed = np.maximum(moved[extended(self._freed, 0)] * held, (last + 1) * is_used)
        born = np.minimum(np.minimum(moved[extended(self._born, len(moved) - 1)], freed), first)
        born = np.where(is_used & (extended(self._home, 0) != _OUTSIDE), first, born)
        sizes = np.append(old.size_bytes, np.array([size for size, _ in added], np.int64))
        kinds = old.kind + [kind for _, kind in added]
        return buffers_from(sizes, born, freed, kinds, np.append(old.on_host, np.zeros(len(added), np.bool_)))
