"""Follow new strides through a graph, with the copies that they bring about and those that they save."""

from msgspec.structs import replace

from dryfit.predict.edits.edit_copies import Originals, copy_op
from dryfit.predict.edits.layout_strides import (
    Layout,
    Strides,
    contiguous_strides,
    format_strides,
    has_strides,
    is_channels_last,
    laid_out,
)
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import Call, Graph, Op

# Autograd first makes this operator's gradient dense, in the format of its input (derivatives.yaml).
_NEED_DENSE = "aten.cudnn_batch_norm_backward"

_Layouts = tuple[Layout | None, ...]


class Spread:
    """``layouts`` gives the buffers that start it. An optimizer takes any layout alike, and is left as it is."""

    def __init__(self, graph: Graph, layouts: dict[int, Layout]) -> None:
        self._graph, self._rewriter, self._layouts = graph, Rewriter(graph), dict(layouts)
        self._originals = Originals(self._rewriter)
        self._sources: dict[int, int] = {}
        """The source of each copy that is no longer made."""
        self._copies: dict[int, dict[tuple[Strides, Strides], Tensor]] = {}
        """For a buffer, by old shape and strides, the views of it that now lie in a copy."""
        self._outcomes: dict[tuple[int, _Layouts], tuple[int, _Layouts]] = {}
        """The new call and its results' layouts, where no copy was involved."""
        self._queued: list[Op] = []
        self.breaks_views = False
        """The script reshapes a tensor in a way that now takes a copy, which ``view`` refuses to make."""

    def finish(self) -> Graph:
        skipped = [scope.role in ("setup", "optimizer") or scope.on_host for scope in self._graph.scopes]
        changed = self._layouts.keys()
        for position, op in enumerate(self._graph.ops):
            if not skipped[op.scope] and not changed.isdisjoint(op.inputs):
                self._follow(position, op)
        self._originals.free_early()
        return self._rewriter.finish()

    def _follow(self, position: int, op: Op) -> None:
        key = (op.call, tuple(map(self._layouts.get, op.inputs)))
        is_plain = self._copies.keys().isdisjoint(op.inputs) and self._sources.keys().isdisjoint(op.inputs)
        if is_plain and key in self._outcomes:
            call, layouts = self._outcomes[key]
            self._layouts |= {buffer: each for buffer, each in zip(op.outputs, layouts, strict=True) if each}
            self._originals.read(position, op.inputs)
            self._rewriter.replace_op(position, (Op(call, op.scope, op.inputs, op.outputs, op.node),))
            return
        ops = self._work_out(position, op)
        self._rewriter.replace_op(position, ops)
        if is_plain and len(ops) == 1 and self._graph.calls[op.call].name != "aten.clone":
            self._outcomes[key] = ops[0].call, tuple(map(self._layouts.get, op.outputs))

    def _work_out(self, position: int, op: Op) -> list[Op]:
        call, self._queued = self._graph.calls[op.call], []
        given = [self._input(position, old) for old in map(Tensor, op.inputs, call.inputs)]
        if call.name == "aten.clone" and self._copies_nothing(position, call, given[0]):
            self._take_source(Tensor(op.outputs[0], call.outputs[0]), given[0])
            return []
        if call.name == _NEED_DENSE:
            self._make_dense(position, call, given)
        made = [self._output(position, given, old) for old in map(Tensor, op.outputs, call.outputs)]
        self._originals.read(position, (each.buffer for each in given))
        new = self._rewriter.new_op(call.name, op.scope, given, made, call.kind, call.syncs, **call.attributes)
        return [*self._queued, replace(new, node=op.node)]

    def _input(self, position: int, old: Tensor) -> Tensor:
        source = self._sources.get(old.buffer, old.buffer)
        if copy := self._copy_of(old):
            self._originals.read_copy(position, source, copy.buffer)
            return _with_strides(old, copy.operand.strides)._replace(buffer=copy.buffer)
        layout = self._layouts.get(old.buffer)
        strides = layout.view(old.operand) if layout else None
        return _with_strides(old, strides or old.operand.strides)._replace(buffer=source)

    def _output(self, position: int, given: list[Tensor], old: Tensor) -> Tensor:
        op = self._graph.ops[position]
        if old.buffer in op.inputs:
            return self._view(position, given, old) if old.buffer in self._layouts else old
        call = replace(self._graph.calls[op.call], inputs=tuple(each.operand for each in given))
        new = laid_out(call, old.operand)
        if new != old.operand:
            self._layouts[old.buffer] = Layout(new.shape, old.operand.strides, new.strides)
        return Tensor(old.buffer, new)

    def _view(self, position: int, given: list[Tensor], old: Tensor) -> Tensor:
        """``reshape`` copies what it cannot view, and later views of its result then lie in that copy."""
        op = self._graph.ops[position]
        index = op.inputs.index(old.buffer)
        viewed = self._graph.calls[op.call].inputs[index]
        if not self._copy_of(Tensor(old.buffer, viewed)):
            if (strides := self._layouts[old.buffer].view(old.operand)) is not None:
                return Tensor(given[index].buffer, replace(old.operand, strides=strides))
            given[index] = self._copy(position, given[index], contiguous_strides(viewed.shape))
            self.breaks_views |= self._graph.scopes[op.scope].role != "backward"
        strides = Layout(viewed.shape, viewed.strides, given[index].operand.strides).view(old.operand)
        view = _with_strides(old, strides or contiguous_strides(old.operand.shape))._replace(buffer=given[index].buffer)
        self._copies.setdefault(old.buffer, {})[old.operand.shape, old.operand.strides] = view
        return view

    def _copy_of(self, old: Tensor) -> Tensor | None:
        return self._copies.get(old.buffer, {}).get((old.operand.shape, old.operand.strides))

    def _make_dense(self, position: int, call: Call, given: list[Tensor]) -> None:
        names = [each.name for each in call.inputs]
        image = given[names.index("input")].operand
        index = names.index("grad_output")
        strides = format_strides(image.shape, is_channels_last(image))
        if not has_strides(given[index].operand, strides):
            given[index] = self._copy(position, given[index], strides)

    def _copy(self, position: int, source: Tensor, strides: Strides) -> Tensor:
        operand = replace(source.operand, strides=strides)
        copy = Tensor(self._rewriter.new_buffer(operand.distinct_bytes), operand)
        call = Call("aten.clone", (source.passed_as("self").operand,), (copy.passed_as("").operand,), kind="pointwise")
        self._queued.append(
            copy_op(self._rewriter.call_id(call), self._graph.ops[position], source.buffer, copy.buffer)
        )
        self._originals.read(position, [source.buffer])
        return copy

    def _copies_nothing(self, position: int, call: Call, source: Tensor) -> bool:
        """``contiguous`` and ``reshape`` copy only if they must. A batch norm's own copy is made again if need be."""
        graph, strides = self._graph, call.outputs[0].strides
        (copy,) = graph.ops[position].outputs
        reorders = call.attributes.get("memory_format") == "contiguous_format"
        if not reorders or has_strides(call.inputs[0], strides) or graph.buffers[copy].kind == "gradient":
            return False
        readers = (graph.calls[op.call] for op in graph.ops[position + 1 : position + 3] if copy in op.inputs)
        reader = next(readers, call)
        if reader.name == "aten._unsafe_view":  # the second half of `reshape`
            return Layout(source.operand.shape, strides, source.operand.strides).view(reader.outputs[0]) is not None
        return has_strides(source.operand, strides) or reader.name == _NEED_DENSE

    def _take_source(self, copy: Tensor, source: Tensor) -> None:
        """The source now serves the copy's readers, and lives as long as they need."""
        rewriter = self._rewriter
        was, kept = rewriter.buffers[copy.buffer], rewriter.buffers[source.buffer]
        kind = was.kind if kept.kind == "temporary" else kept.kind
        rewriter.buffers[source.buffer] = replace(kept, freed_at=max(was.freed_at, kept.freed_at), kind=kind)
        rewriter.drop_buffer(copy.buffer)
        self._sources[copy.buffer] = source.buffer
        self._layouts[copy.buffer] = Layout(copy.operand.shape, copy.operand.strides, source.operand.strides)


def _with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    return Tensor(tensor.buffer, replace(tensor.operand, strides=strides))
