"""Keep track of which buffers are in half precision, and make the casts between the two types."""

from collections.abc import Sequence

from msgspec.structs import replace

from dryfit.predict.edits.edit_copies import Originals, copy_op
from dryfit.predict.edits.layout_strides import packed_like
from dryfit.predict.edits.precision_rules import castable, in_half, promotes_to_half
from dryfit.predict.rewriting import Rewriter, retyped
from dryfit.records.graph import Call, Graph, Op, Operand


class Casts:
    """Ops are rewritten in order: casts are queued, and ``emit`` puts them before the op that needs them."""

    def __init__(self, graph: Graph, dtype: str) -> None:
        self.graph, self.dtype, self.rewriter = graph, dtype, Rewriter(graph)
        self.originals = Originals(self.rewriter)
        self.half: set[int] = set()
        self.stay_wide = {index for index, buffer in enumerate(graph.buffers) if buffer.kind == "gradient"}
        """Gradients of float32 tensors. One that is computed in half precision is cast back at once."""
        self.castable = [castable(call) for call in graph.calls]
        self._queued: list[Op] = []
        self._cast_calls: dict[tuple[Operand, bool], tuple[int, int]] = {}
        self._typed_calls: dict[tuple[int, tuple[bool, ...], bool | None], tuple[int, list[int]]] = {}

    def cast(self, position: int, source: int, operand: Operand) -> int:
        """Queue a copy of the operand in the other type."""
        call, size_bytes = self._cast_call(operand, to_half=source not in self.half)
        copy = self.rewriter.new_buffer(size_bytes)
        if source not in self.half:
            self.half.add(copy)
        self.originals.read(position, (source,))
        self._queued.append(copy_op(call, self.graph.ops[position], source, copy))
        return copy

    def halve(self, buffer: int) -> None:
        buffers = self.rewriter.buffers
        buffers[buffer] = replace(buffers[buffer], size_bytes=buffers[buffer].size_bytes // 2)
        self.half.add(buffer)

    def is_whole(self, buffer: int, operand: Operand) -> bool:
        return buffer < len(self.graph.buffers) and operand.distinct_bytes == self.graph.buffers[buffer].size_bytes

    def emit(self, position: int, inputs: Sequence[int], result_is_half: bool | None = None) -> bool:
        """Run the op on these buffers. Its result is promoted from them by default. True if that is half."""
        op, half = self.graph.ops[position], self.half
        self.originals.read(position, inputs)
        if not result_is_half and not self._queued and half.isdisjoint(inputs) and tuple(inputs) == op.inputs:
            return False
        call, changed = self._typed_call(op.call, tuple([buffer in half for buffer in inputs]), result_is_half)
        outputs = [inputs[op.inputs.index(buffer)] if buffer in op.inputs else buffer for buffer in op.outputs]
        widenings = [each for index in changed for each in self._narrow(op, call, outputs, index)]
        typed = Op(call, op.scope, tuple(inputs), tuple(outputs), op.node)
        self.rewriter.replace_op(position, [*self._queued, typed, *widenings])
        self._queued.clear()
        return bool(changed)

    def append_queued(self, position: int) -> None:
        self.rewriter.replace_op(position, [*self.rewriter.ops_at(position), *self._queued])
        self._queued.clear()

    def finish(self) -> Graph:
        self.originals.free_early()
        return self.rewriter.finish()

    def _narrow(self, op: Op, call: int, outputs: list[int], index: int) -> list[Op]:
        """Halve a new result, or return the cast that it needs."""
        result, buffers = outputs[index], self.rewriter.buffers
        if result < 0 or result in self.half or op.outputs[index] in op.inputs:
            return []
        if result not in self.stay_wide:
            self.halve(result)
            return []
        outputs[index] = self.rewriter.new_buffer(buffers[result].size_bytes // 2)
        widening, _ = self._cast_call(self.rewriter.calls[call].outputs[index], to_half=False)
        return [Op(widening, op.scope, (outputs[index],), (result,), op.node)]

    def _typed_call(self, index: int, halves: tuple[bool, ...], result_is_half: bool | None) -> tuple[int, list[int]]:
        """The new call, and which of its outputs have shrunk."""
        key = (index, halves, result_is_half)
        if key not in self._typed_calls:
            call = self.graph.calls[index]
            is_half = promotes_to_half(call, halves) if result_is_half is None else result_is_half
            typed = in_half(call, halves, is_half, self.dtype)
            changed = [number for number, each in enumerate(call.outputs) if each != typed.outputs[number]]
            self._typed_calls[key] = self.rewriter.call_id(typed), changed
        return self._typed_calls[key]

    def _cast_call(self, operand: Operand, to_half: bool) -> tuple[int, int]:
        """With the size of its result. Autocast comes before any broadcast, so that costs nothing."""
        if (operand, to_half) not in self._cast_calls:
            before, after = ("float32", self.dtype) if to_half else (self.dtype, "float32")
            shape = tuple(size if step else 1 for size, step in zip(operand.shape, operand.strides, strict=True))
            source = retyped(replace(operand, name="self", shape=shape, written=False), before)
            copy = retyped(replace(source, name="", strides=packed_like(source)), after)
            call = Call("aten._to_copy", (source,), (copy,), {"non_blocking": False, "dtype": after})
            self._cast_calls[operand, to_half] = self.rewriter.call_id(call), copy.distinct_bytes
        return self._cast_calls[operand, to_half]
