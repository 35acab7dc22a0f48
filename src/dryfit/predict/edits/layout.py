"""``model.to(memory_format=torch.channels_last)``: the weights' new strides spread through the graph."""

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit, at
from dryfit.predict.edits.edit_copies import Originals
from dryfit.predict.edits.layout_strides import (
    CONVOLUTIONS,
    Layout,
    channels_last_strides,
    contiguous_strides,
    format_strides,
    has_strides,
    is_channels_last,
    laid_out,
)
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import Call, Graph, Op, Operand
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}
# Torch copies this argument if it is not dense, in contiguous format or else in the format of the op's `input`.
_ALWAYS_CONTIGUOUS = {"aten.native_group_norm": "input"}
_AS_ITS_INPUT = {"aten.cudnn_batch_norm": "input", "aten.cudnn_batch_norm_backward": "grad_output"}

_Layouts = tuple[Layout | None, ...]


def channels_last(phase: GraphPhase) -> Edit | None:
    graph = phase.graph
    ranks = _ranks_to_convert(graph)
    if len(ranks) != 1:  # one call of `to` cannot convert both ranks
        return None
    (rank,) = ranks
    spread = Spread(graph, rank)
    edited = spread.finish()
    words = f"call `.to(memory_format=torch.{_FORMATS[rank]})` on the model before it runs{at(graph.sites.model)}"
    words += ", and use `.reshape()` where `.view()` then fails" if spread.breaks_views else ""
    return Edit(replace(phase, graph=edited), Change("channels-last", words, changes_numerics=False))


def _ranks_to_convert(graph: Graph) -> set[int]:
    weights = {n: call.inputs[1] for n, call in enumerate(graph.calls) if call.name in CONVOLUTIONS[:2]}
    ranks = {
        n: len(each.shape) for n, each in weights.items() if len(each.shape) in _FORMATS and not is_channels_last(each)
    }
    ops = (op for op in (graph.ops if ranks else ()) if op.call in ranks and not graph.scopes[op.scope].on_host)
    return {ranks[op.call] for op in ops if not is_channels_last(graph.calls[op.call].outputs[0])}


class Spread:
    """Gives the weights of one rank channels-last strides, and follows them op by op."""

    def __init__(self, graph: Graph, rank: int) -> None:
        self._graph, self._rewriter = graph, Rewriter(graph)
        self._originals = Originals(self._rewriter)
        self._layouts = _converted_weights(graph, rank)
        self._aliases: dict[int, int] = {}
        """The source of each copy that is no longer made."""
        self._copies: dict[tuple[int, tuple[int, ...], tuple[int, ...]], Tensor] = {}
        """What stands in for a view, known by its buffer, shape and old strides, since it took a copy."""
        self._calls: dict[tuple[int, _Layouts], tuple[int, Call] | None] = {}
        self.breaks_views = False

    def finish(self) -> Graph:
        skipped = [scope.role in ("setup", "optimizer") or scope.on_host for scope in self._graph.scopes]
        changed = self._layouts.keys()
        for position, op in enumerate(self._graph.ops):
            if not skipped[op.scope] and not changed.isdisjoint(op.inputs):
                self._follow(position, op)
        self._originals.free_early()
        return self._rewriter.finish()

    def _follow(self, position: int, op: Op) -> None:
        call, copying = self._graph.calls[op.call], list[Op]()
        given = [self._input(position, Tensor(*each), copying) for each in zip(op.inputs, call.inputs, strict=True)]
        if self._copies_nothing(position, op, call, given):
            self._alias(position, Tensor(op.outputs[0], call.outputs[0]), given[0])
            return
        self._make_dense(position, call, given, copying)
        fed = replace(call, inputs=tuple(each.operand for each in given))
        made = [
            self._output(position, fed, given, Tensor(*each), copying)
            for each in zip(op.outputs, call.outputs, strict=True)
        ]
        fed = replace(fed, inputs=tuple(each.operand for each in given), outputs=tuple(each.operand for each in made))
        inputs, outputs = (tuple(each.buffer for each in tensors) for tensors in (given, made))
        self._originals.read(position, inputs)
        self._rewriter.replace_op(
            position, [*copying, Op(self._rewriter.call_id(fed), op.scope, inputs, outputs, op.node)]
        )

    def _input(self, position: int, old: Tensor, copying: list[Op]) -> Tensor:
        if (layout := self._layouts.get(old.buffer)) is None:
            return old
        if (copy := self._copies.get(_key(old))) is not None:
            self._originals.passed_over(position, self._aliases.get(old.buffer, old.buffer))
            self._keep_for_backward(position, copy.buffer)
            return Tensor(copy.buffer, replace(old.operand, strides=copy.operand.strides))
        if (strides := layout.view(old.operand)) is None:  # a saved tensor, of a shape that no view op showed
            return old
        return Tensor(self._aliases.get(old.buffer, old.buffer), replace(old.operand, strides=strides))

    def _output(self, position: int, call: Call, given: list[Tensor], old: Tensor, copying: list[Op]) -> Tensor:
        op = self._graph.ops[position]
        if old.buffer not in op.inputs:
            new = laid_out(call, old.operand)
            if new != old.operand:
                self._layouts[old.buffer] = Layout(new.shape, old.operand.strides, new.strides)
            return Tensor(old.buffer, new)
        index = op.inputs.index(old.buffer)
        source = self._graph.calls[op.call].inputs[index]
        if (layout := self._layouts.get(old.buffer)) is None:
            return old
        if _key(Tensor(old.buffer, source)) in self._copies:
            layout = Layout(source.shape, source.strides, given[index].operand.strides)
        elif (strides := layout.view(old.operand)) is not None:
            return Tensor(given[index].buffer, replace(old.operand, strides=strides))
        else:  # `reshape` copies what it cannot view
            given[index] = self._copy(position, given[index], contiguous_strides(source.shape), copying)
            layout = Layout(source.shape, source.strides, given[index].operand.strides)
            self.breaks_views |= self._graph.scopes[op.scope].role != "backward"
        strides = layout.view(old.operand) or contiguous_strides(old.operand.shape)
        self._copies[_key(old)] = Tensor(given[index].buffer, replace(old.operand, strides=strides))
        return self._copies[_key(old)]

    def _make_dense(self, position: int, call: Call, given: list[Tensor], copying: list[Op]) -> None:
        if (name := (_ALWAYS_CONTIGUOUS | _AS_ITS_INPUT).get(call.name)) is None:
            return
        names = [each.name for each in call.inputs]
        index, image = names.index(name), given[names.index("input")].operand
        strides = format_strides(image.shape, call.name in _AS_ITS_INPUT and is_channels_last(image))
        if not has_strides(given[index].operand, strides):
            given[index] = self._copy(position, given[index], strides, copying)
            self._copies[_key(Tensor(self._graph.ops[position].inputs[index], call.inputs[index]))] = given[index]

    def _copy(self, position: int, source: Tensor, strides: tuple[int, ...], copying: list[Op]) -> Tensor:
        operand = replace(source.operand, strides=strides)
        copy = Tensor(self._rewriter.new_buffer(operand.distinct_bytes), operand)
        op = self._graph.ops[position]
        clone = self._rewriter.new_op(
            "aten.clone", op.scope, [source.passed_as("self")], [copy.passed_as("")], "pointwise"
        )
        copying.append(replace(clone, node=op.node))
        self._originals.read(position, [source.buffer])
        return copy

    def _keep_for_backward(self, position: int, copy: int) -> None:
        roles = self._graph.scopes[self._graph.ops[position].scope].role
        if roles == "backward":
            self._rewriter.buffers[copy] = replace(self._rewriter.buffers[copy], kind="activation")

    def _copies_nothing(self, position: int, op: Op, call: Call, given: list[Tensor]) -> bool:
        """``contiguous()`` returns what is already so. A batch norm's own call is made again if need be."""
        if call.name != "aten.clone" or call.attributes.get("memory_format") != "contiguous_format":
            return False
        strides = call.outputs[0].strides
        if has_strides(call.inputs[0], strides) or self._graph.buffers[op.outputs[0]].kind == "gradient":
            return False
        following = (each for each in self._graph.ops[position + 1 : position + 3] if op.outputs[0] in each.inputs)
        return has_strides(given[0].operand, strides) or any(
            self._graph.calls[each.call].name in _AS_ITS_INPUT for each in following
        )

    def _alias(self, position: int, copy: Tensor, source: Tensor) -> None:
        rewriter = self._rewriter
        was, kept = rewriter.buffers[copy.buffer], rewriter.buffers[source.buffer]
        kind = was.kind if kept.kind == "temporary" else kept.kind
        rewriter.buffers[source.buffer] = replace(kept, freed_at=max(was.freed_at, kept.freed_at), kind=kind)
        rewriter.drop_buffer(copy.buffer)
        rewriter.replace_op(position, ())
        self._aliases[copy.buffer] = source.buffer
        self._layouts[copy.buffer] = Layout(copy.operand.shape, copy.operand.strides, source.operand.strides)


def _key(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return tensor.buffer, tensor.operand.shape, tensor.operand.strides


def _converted_weights(graph: Graph, rank: int) -> dict[int, Layout]:
    """A weight's own shape is the one in which the model first reads it."""
    unseen = {index for index, buffer in enumerate(graph.buffers) if buffer.kind == "weight" and not buffer.on_host}
    shapes: dict[int, Operand] = {}
    for op in graph.ops:
        if not unseen.isdisjoint(op.inputs) and graph.scopes[op.scope].role != "setup":
            shapes |= {n: each for n, each in zip(op.inputs, graph.calls[op.call].inputs, strict=True) if n in unseen}
            unseen.difference_update(op.inputs)
    return {
        index: Layout(each.shape, each.strides, channels_last_strides(each.shape))
        for index, each in shapes.items()
        if len(each.shape) == rank
    }
