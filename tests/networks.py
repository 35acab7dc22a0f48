"""Random networks of repeated blocks with their backward passes, and what any graph made from one must satisfy."""

from hypothesis import strategies as st
from msgspec.structs import replace
from workloads import Trace, workload_of

from dryfit.records.graph import Scope
from dryfit.records.integrity import first_flaw

LAYERS = ("product", "tanh", "relu_", "gate", "residual", "centre", "softmax", "dropout", "cast", "item")
networks = st.builds(
    lambda layers, blocks, steps: network(layers, blocks=blocks, steps=steps),
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=8),
    st.integers(1, 4),
    st.integers(1, 2),
)


def network(layers, *, blocks=1, steps=1, rows=512, width=256, **scope):
    """Each block is a product and then `layers`. Other keywords are fields of the model's scopes."""
    recorder = _Recorder(rows, width, scope)
    weights = [[recorder.weight() for _ in range(len(layers) + 1)] for _ in range(blocks)]
    for _ in range(steps):
        recorder.step(["product", *layers], weights)
    return workload_of(_freed_after_last_use(recorder.trace.graph()), steps=steps)


def _freed_after_last_use(graph):
    """Gradients last until their step ends."""
    ends = {}
    for span in graph.spans:
        for position, op in enumerate(graph.ops[span.start : span.stop], span.start):
            for index in op.inputs + op.outputs:
                ends[index] = span.stop if graph.buffers[index].kind == "gradient" else position + 1
    buffers = (
        each if each.kind == "weight" else replace(each, freed_at=ends[n]) for n, each in enumerate(graph.buffers)
    )
    return replace(graph, buffers=tuple(buffers))


class _Recorder:
    def __init__(self, rows, width, scope):
        self.trace, self.shape, self.scope = Trace(), (rows, width), scope

    def weight(self):
        return self.trace.tensor(self.shape[1], self.shape[1], kind="weight")

    def op(self, name, inputs, kind="pointwise", shape=None, into=None, buffer="temporary", **attributes):
        result = into or self.trace.tensor(*(shape or self.shape), kind=buffer)
        self.trace.op(f"aten.{name}", inputs, result, kind=kind, **attributes)
        return result

    def step(self, layers, weights):
        trace, undo = self.trace, []
        trace.scope = Scope("other")
        x = trace.to_device(*self.shape)
        for index, own in enumerate(weights):
            module, entry = f"Net.blocks.{index}.inner", x
            trace.scope = Scope("forward", module, **self.scope)
            for layer, weight in zip(layers, own, strict=True):
                x, backward = self.layer(layer, x, entry, weight)
                undo.append((module, backward))
        trace.scope = Scope("other")
        gradient = self.op("sin", {"self": x})
        for module, backward in reversed(undo):
            trace.scope = Scope("backward", module, **self.scope)
            gradient = backward(gradient)
        trace.scope = Scope("other")
        trace.item(gradient)
        trace.end_span()

    def layer(self, name, x, entry, weight):
        op = self.op
        match name:
            case "product":

                def backward(gradient):
                    transposed = x._replace(shape=x.shape[::-1])
                    op("mm", {"self": transposed, "mat2": gradient}, "kernel", weight.shape, buffer="gradient")
                    return op("mm", {"self": gradient, "mat2": weight}, "kernel")

                return op("mm", {"self": x, "mat2": weight}, "kernel"), backward
            case "tanh":
                y = op("tanh", {"self": x})
                return y, lambda gradient: op("tanh_backward", {"grad_output": gradient, "output": y})
            case "relu_":
                y = op("neg", {"self": x})
                op("relu_", {"self": y}, into=y)
                return y, lambda gradient: op("threshold_backward", {"grad_output": gradient, "self": y})
            case "gate":
                gate = op("sigmoid", {"self": x})
                return op("mul", {"self": x, "other": gate}), lambda g: op("addcmul", {"a": g, "b": x, "c": gate})
            case "residual":
                return op("add", {"self": x, "other": entry}), lambda gradient: gradient
            case "centre":
                mean = op("mean", {"self": x}, "reduction", (self.shape[0], 1), dim=[-1])
                return op("sub", {"self": x, "other": mean}), lambda gradient: gradient
            case "softmax":
                y = op("_softmax", {"self": x}, "kernel", dim=-1)
                return y, lambda g: op("_softmax_backward_data", {"grad_output": g, "output": y}, "kernel", dim=-1)
            case "dropout":
                noise = op("rand_like", {"self": x}, "kernel")
                return op("mul", {"self": x, "other": noise}), lambda g: op("mul", {"self": g, "other": noise})
            case "cast":
                return op("clone", {"self": x}), lambda gradient: gradient
        self.trace.item(x)
        return x, lambda gradient: gradient


def assert_sound(phase):
    """It is a valid record, and each op finds its buffers alive and what it reads already written."""
    graph = phase.graph
    assert first_flaw(workload_of(graph, loaders=phase.loaders)) is None
    written = {-1}
    for position, op in enumerate(graph.ops):
        call = graph.calls[op.call]
        for index in set(op.inputs + op.outputs) - {-1} if call.kind != "view" else ():
            buffer = graph.buffers[index]
            assert buffer.allocated_at <= position < buffer.freed_at, (position, call.name, buffer)
            is_fresh = index in op.inputs and index not in written and buffer.allocated_at == position
            assert not is_fresh or call.name == "aten.copy_" or buffer.kind in ("weight", "input"), (
                position,
                call.name,
                buffer,
            )
        written.update(op.outputs)


def moved_bytes(graph):
    calls = [graph.calls[op.call] for op in graph.ops]
    return sum(each.distinct_bytes for call in calls if call.kind != "view" for each in call.inputs + call.outputs)


def names(graph, role=None):
    return [graph.calls[op.call].name for op in graph.ops if role in (None, graph.scopes[op.scope].role)]
