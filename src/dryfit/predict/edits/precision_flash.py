"""Flash attention lays its results out like its arguments, where efficient attention has one fixed layout."""

from msgspec.structs import replace

from dryfit.predict.edits.layout_spread import Spread
from dryfit.predict.edits.layout_strides import Layout, has_strides, packed_like
from dryfit.predict.edits.precision_rules import becomes_flash
from dryfit.predict.rewriting import Rewriter
from dryfit.records.graph import Call, Graph


def in_flash_layouts(graph: Graph) -> Graph:
    """The same graph where the layouts agree, as they do in most models."""
    calls = {index: _laid_out(call) for index, call in enumerate(graph.calls) if becomes_flash(call)}
    calls = {index: call for index, call in calls.items() if call != graph.calls[index]}
    if not calls:
        return graph
    rewriter, layouts = Rewriter(graph), {}
    for position, op in enumerate(graph.ops):
        if call := calls.get(op.call):
            rewriter.replace_op(position, [replace(op, call=rewriter.call_id(call))])
            for buffer, old, new in zip(op.outputs, graph.calls[op.call].outputs, call.outputs, strict=True):
                if old != new:
                    layouts[buffer] = Layout(old.shape, old.strides, new.strides)
    return Spread(rewriter.finish(), layouts).finish()


def _laid_out(call: Call) -> Call:
    given, outputs = {operand.name: operand for operand in call.inputs}, list(call.outputs)
    names = ("query", "key", "value") if call.name.endswith("_backward") else ("query",)
    for index, (output, name) in enumerate(zip(call.outputs, names, strict=False)):
        strides = packed_like(given[name])
        if output.shape == given[name].shape and not has_strides(output, strides):
            outputs[index] = replace(output, strides=strides)
    return replace(call, outputs=tuple(outputs))
