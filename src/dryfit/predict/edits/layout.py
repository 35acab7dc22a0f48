"""``model.to(memory_format=torch.channels_last)``, which spares cuDNN a change of layout around each convolution."""

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit, at
from dryfit.predict.edits.layout_spread import Spread
from dryfit.predict.edits.layout_strides import Layout, channels_last_strides, is_channels_last
from dryfit.records.graph import Call, Graph, Operand
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

_FORMATS = {4: "channels_last", 5: "channels_last_3d"}


def channels_last(phase: GraphPhase) -> Edit | None:
    graph = phase.graph
    ranks = _ranks_to_convert(graph)
    if len(ranks) != 1:  # one call of `to` cannot convert both
        return None
    (rank,) = ranks
    spread = Spread(graph, _converted_weights(graph, rank))
    edited = replace(phase, graph=spread.finish())
    words = f"call .to(memory_format=torch.{_FORMATS[rank]}) on the model before it runs{at(graph.sites.model)}"
    words += ", and use .reshape() where .view() then fails" if spread.breaks_views else ""
    return Edit(edited, Change("channels-last", words, changes_numerics=False))


def _ranks_to_convert(graph: Graph) -> set[int]:
    ranks = {index: len(call.inputs[1].shape) for index, call in enumerate(graph.calls) if _would_change(call)}
    ops = graph.ops if ranks else ()
    return {ranks[op.call] for op in ops if op.call in ranks and not graph.scopes[op.scope].on_host}


def _would_change(call: Call) -> bool:
    if call.name != "aten.convolution" or len(call.inputs[1].shape) not in _FORMATS:
        return False
    result = call.outputs[0]
    return result.strides[1] != 1 and not any(map(is_channels_last, call.inputs))


def _converted_weights(graph: Graph, rank: int) -> dict[int, Layout]:
    """A weight's own shape is the one in which the model first reads it."""
    unseen = {index for index, buffer in enumerate(graph.buffers) if buffer.kind == "weight" and not buffer.on_host}
    seen: dict[int, Operand] = {}
    for op in graph.ops:
        if not unseen.isdisjoint(op.inputs) and graph.scopes[op.scope].role != "setup":
            seen |= {n: each for n, each in zip(op.inputs, graph.calls[op.call].inputs, strict=True) if n in unseen}
            unseen.difference_update(op.inputs)
    return {
        index: Layout(each.shape, each.strides, channels_last_strides(each.shape))
        for index, each in seen.items()
        if len(each.shape) == rank
    }
