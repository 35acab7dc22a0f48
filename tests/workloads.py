"""Hand-made Workloads, for tests that need no dry run.

``mlp_job`` is a whole training job with a few dials. ``Trace`` builds any other graph, op by op.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.records.graph import TO_DEVICE, TO_HOST, Buffer, Call, Graph, HostWork, Op, Operand, Scope, Span
from dryfit.records.workload import Capture, GpuView, GraphPhase, Length, Loader, Origin, Workload

ELEMENT_BYTES = {"float64": 8, "int64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "int8": 1}
H100 = GpuView("NVIDIA H100 80GB HBM3", (9, 0), 80 << 30)


def operand(name, shape, dtype="float32", *, written=False):
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Operand(name, tuple(shape), strides, dtype, ELEMENT_BYTES[dtype], written)


class Tensor(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    dtype: str


class Trace:
    """A graph in the making. Buffers live until ``free``; ``end_span`` closes the ops since the last span."""

    def __init__(self):
        self.scope = Scope("forward")
        self._calls, self._scopes = {}, {}
        self._ops, self._buffers, self._spans, self._host_work = [], [], [], []

    def tensor(self, *shape, dtype="float32", kind="temporary", on_host=False):
        size_bytes = math.prod(shape) * ELEMENT_BYTES[dtype]
        self._buffers.append([size_bytes, len(self._ops), None, kind, on_host])
        return Tensor(len(self._buffers) - 1, shape, dtype)

    def free(self, *tensors):
        for tensor in tensors:
            self._buffers[tensor.buffer][2] = len(self._ops)

    def op(self, name, inputs, output=None, *, kind="kernel", syncs=False, **attributes):
        """Record a call on ``inputs``, a dict by schema name, and return ``output``."""
        outputs = [output] if output else []
        call = Call(
            name,
            tuple(operand(key, t.shape, t.dtype, written=t is output) for key, t in inputs.items()),
            tuple(operand("", t.shape, t.dtype) for t in outputs),
            attributes,
            kind,
            syncs,
        )
        key = (name, call.inputs, call.outputs, repr(attributes), kind, syncs)
        call_index = self._calls.setdefault(key, (len(self._calls), call))[0]
        scope_index = self._scopes.setdefault(self.scope, len(self._scopes))
        buffers = tuple(t.buffer for t in inputs.values()), tuple(t.buffer for t in outputs)
        self._ops.append(Op(call_index, scope_index, *buffers))
        return output

    def mm(self, left, right, kind="temporary"):
        product = self.tensor(left.shape[0], right.shape[1], dtype=left.dtype, kind=kind)
        return self.op("aten.mm", {"self": left, "mat2": right}, product)

    def relu(self, source, kind="temporary"):
        result = self.tensor(*source.shape, dtype=source.dtype, kind=kind)
        return self.op("aten.relu", {"self": source}, result, kind="pointwise")

    def to_device(self, *shape, dtype="float32", non_blocking=False):
        source, batch = Tensor(-1, shape, dtype), self.tensor(*shape, dtype=dtype, kind="input")
        return self.op(TO_DEVICE, {"self": source}, batch, syncs=not non_blocking, non_blocking=non_blocking)

    def item(self, source):
        self.op(TO_HOST, {"self": source._replace(shape=())}, syncs=True, non_blocking=False)

    def host_work(self, **fields):
        """Time in the main process before the next op. ``loader=0`` fetches a batch from the first loader."""
        self._host_work.append(HostWork(len(self._ops), **fields))

    def end_span(self, activity="step", repeats=1.0):
        start = self._spans[-1].stop if self._spans else 0
        self._spans.append(Span(start, len(self._ops), activity, repeats, tuple(self._host_work)))
        self._host_work = []

    def graph(self):
        buffers = (
            Buffer(size, start, len(self._ops) if stop is None else stop, kind, on_host)
            for size, start, stop, kind, on_host in self._buffers
        )
        calls = tuple(call for _, call in self._calls.values())
        return Graph(calls, tuple(self._scopes), tuple(self._ops), tuple(buffers), tuple(self._spans))


def loader(*, cpu_seconds=0.0, workers=0, samples_per_batch=64, **fields):
    """A DataLoader whose costs are per batch."""
    defaults = {"wait_seconds": 0.0, "read_bytes": 0.0, "batch_bytes": 0.0, "prefetch_batches": 2}
    return Loader(
        location="train.py:10",
        samples_per_batch=samples_per_batch,
        cpu_seconds=cpu_seconds,
        workers=workers,
        **defaults | fields,
    )


def with_loader(workload, source):
    """The same job, with each step's batch fetched from a DataLoader."""
    (capture,) = workload.captures
    (phase,) = capture.phases
    spans = tuple(
        replace(span, host_work=(HostWork(span.start, loader=0),)) if span.activity == "step" else span
        for span in phase.graph.spans
    )
    phase = replace(phase, graph=replace(phase.graph, spans=spans), loaders=(source,))
    return replace(workload, captures=(replace(capture, phases=(phase,)),))


def workload_of(graph, *, steps=1.0, covers="job", samples_per_step=None, gpu=H100, capture=None, **phase):
    """Wrap a graph. ``capture`` is a dict of the Capture's fields; other keywords are the phase's."""
    length = Length(steps, covers, "the test", samples_per_step=samples_per_step)
    defaults = {"length": length, "trains": True, "parameters": 0, "trainable_parameters": 0}
    phases = (GraphPhase(graph=graph, **defaults | phase),)
    fields = {"gpu": gpu, "phases": phases, "startup_seconds": 2.0, "process_bytes": 500 << 20}
    origin = Origin(("train.py",), "Intel(R) Xeon(R) Platinum 8488C", {"torch": "2.9.0"}, "2026-01-01")
    return Workload(origin, (Capture(**fields | (capture or {})),))


def mlp_job(*, layers=4, width=1024, batch=64, dtype="float32", steps=1000, loader=None, **fields):
    """SGD on square layers: ``layers * width**2`` weights, as many gradients, and a ``loss.item()`` a step.

    Other keywords go to ``workload_of``.
    """
    trace = Trace()
    weights = [trace.tensor(width, width, dtype=dtype, kind="weight") for _ in range(layers)]
    if loader:
        trace.host_work(loader=0)
    activations = [trace.to_device(batch, width, dtype=dtype)]
    for weight in weights:
        product = trace.mm(activations[-1], weight)
        activations.append(trace.relu(product, "activation"))
        trace.free(product)
    trace.scope = Scope("backward")
    upstream, gradients = activations.pop(), []
    for weight, saved in zip(reversed(weights), reversed(activations), strict=True):
        gradients.append(trace.mm(saved._replace(shape=(width, batch)), upstream, "gradient"))
        spent, upstream = upstream, trace.mm(upstream, weight)
        trace.free(spent, saved)
    trace.scope = Scope("optimizer")
    for weight, gradient in zip(reversed(weights), gradients, strict=True):
        trace.op("aten.add_", {"self": weight, "other": gradient}, weight, kind="pointwise")
    trace.item(upstream)
    trace.end_span("step", steps)
    parameters = layers * width**2
    sizes = {"parameters": parameters, "trainable_parameters": parameters, "samples_per_step": batch}
    return workload_of(trace.graph(), steps=steps, loaders=(loader,) if loader else (), **sizes | fields)
