"""When ops read a copy of a tensor in its place, autograd keeps the copy, and the tensor can die sooner."""

from collections.abc import Iterable

from msgspec.structs import replace

from dryfit.predict.rewriting import Rewriter
from dryfit.records.graph import Op


def copy_op(call: int, reader: Op, original: int, copy: int) -> Op:
    """It comes before its reader, and so must not seem to be what made the reader's autograd node."""
    return Op(call, reader.scope, (original,), (copy,), min(reader.node, 0))


class Originals:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._ops = rewriter, rewriter.graph.ops
        self._last_read: dict[int, int] = {}
        self._last_passed_over: dict[int, int] = {}

    def read(self, position: int, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._last_read[buffer] = position

    def read_copy(self, position: int, original: int, copy: int) -> None:
        self._last_passed_over[original] = position
        buffers = self._rewriter.buffers
        if buffers[original].kind in ("activation", "weight", "input") and self._is_backward(position):
            buffers[copy] = replace(buffers[copy], kind="activation")

    def free_early(self) -> None:
        buffers = self._rewriter.buffers
        for index, position in self._last_passed_over.items():
            buffer, last_read = buffers[index], self._last_read[index]
            if buffer.kind != "weight" and last_read < buffer.freed_at and self._dies_with(position, buffer.freed_at):
                is_unsaved = buffer.kind == "activation" and not self._is_backward(last_read)
                buffers[index] = replace(
                    buffer, freed_at=last_read + 1, kind="temporary" if is_unsaved else buffer.kind
                )

    def _is_backward(self, position: int) -> bool:
        return self._rewriter.graph.scopes[self._ops[position].scope].role == "backward"

    def _dies_with(self, position: int, freed_at: int) -> bool:
        """Autograd lets go of a node's tensors when the node has run. What outlives that, the script holds."""
        node = self._ops[position].node
        return self._ops[freed_at - 1].node == node if node else freed_at == position + 1
