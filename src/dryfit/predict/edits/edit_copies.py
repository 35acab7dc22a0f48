"""When ops read a copy of a tensor in its place, autograd keeps the copy, and the tensor can die sooner."""

from collections.abc import Iterable

from msgspec.structs import replace

from dryfit.predict.rewriting import Rewriter


class Originals:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._ops = rewriter, rewriter.graph.ops
        self._last_read: dict[int, int] = {}
        self._last_passed_over: dict[int, int] = {}

    def read(self, position: int, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._last_read[buffer] = position

    def passed_over(self, position: int, buffer: int) -> None:
        self._last_passed_over[buffer] = position

    def free_early(self) -> None:
        buffers, scopes = self._rewriter.buffers, self._rewriter.graph.scopes
        for index, position in self._last_passed_over.items():
            buffer, last_read = buffers[index], self._last_read[index]
            if buffer.kind != "weight" and last_read < buffer.freed_at and self._dies_with(position, buffer.freed_at):
                is_unsaved = buffer.kind == "activation" and scopes[self._ops[last_read].scope].role != "backward"
                buffers[index] = replace(
                    buffer, freed_at=last_read + 1, kind="temporary" if is_unsaved else buffer.kind
                )

    def _dies_with(self, position: int, freed_at: int) -> bool:
        """Autograd lets go of a node's tensors when the node has run. What outlives that, the script holds."""
        node = self._ops[position].node
        return self._ops[freed_at - 1].node == node if node else freed_at == position + 1
