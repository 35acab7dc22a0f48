"""Measurements arranged so that a change of constants is costed on all of them at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from kernel_cases import KernelCase
from msgspec.structs import replace
from scipy.sparse import csr_array
from step_cases import StepCase, dry_run

from dryfit.hardware.specs import Gpu
from dryfit.predict.execution import execute
from dryfit.predict.fusion import as_compiled
from dryfit.predict.gpu.costs import gpu_costs
from dryfit.predict.gpu.doubt import kinds_of
from dryfit.predict.gpu.model import GpuModel, KernelDoubts
from dryfit.predict.memo import by_identity
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats, tabulate
from dryfit.records.graph import Call, Span
from dryfit.records.workload import GraphPhase

_KINDS = len(KernelDoubts.__struct_fields__)


@dataclass
class Observation:
    group: str
    """Those of one group on one GPU share their errors, and so count for less than their number."""
    gpu: Gpu
    calls: Sequence[tuple[Call, float]]
    seconds: float
    source: KernelCase | StepCase
    phase: GraphPhase | None = None

    def step_seconds(self, model: GpuModel) -> float:
        """With the host's part."""
        assert self.phase and isinstance(self.source, StepCase)
        return execute(self.phase, "step", self.source.machine, model).timeline.unhindered_seconds


def of_kernel(case: KernelCase) -> Observation:
    return Observation(case.kind, case.gpu, [(case.call, 1)], case.seconds, case)


def of_steps(cases: Sequence[StepCase]) -> Iterator[Observation]:
    for case, _, capture in dry_run(cases):
        assert case.machine.gpu
        phase = _typical_step(as_compiled(capture, case.machine).phases[0])
        counts = schedule_of(phase.graph, "step").device_call_weights
        calls = [pair for pair in zip(phase.graph.calls, counts.tolist(), strict=True) if pair[1]]
        yield Observation(case.table, case.machine.gpu, calls, case.seconds, case, phase)


@by_identity(8)
def _typical_step(phase: GraphPhase) -> GraphPhase:
    """Whole traces of every job would take gigabytes. Each of these jobs repeats one span."""
    span = max(phase.graph.spans, key=lambda each: each.repeats)
    ops = phase.graph.ops[span.start : span.stop]
    graph = replace(phase.graph, ops=ops, buffers=(), spans=(Span(0, len(ops), "step", 1),))
    return replace(phase, graph=graph)


class _Setting(NamedTuple):
    gpu_id: str
    watts: float
    tf32_matmul: bool
    tf32_convolution: bool


class _Batch:
    """The observations of one setting, as a matrix that counts their distinct calls."""

    def __init__(self, setting: _Setting, observations: Sequence[Observation]) -> None:
        self.setting, self.gpu = setting, observations[0].gpu
        columns: dict[bytes, tuple[int, Call]] = {}
        cells: Counter[tuple[int, int]] = Counter()
        for row, observation in enumerate(observations):
            for call, count in observation.calls:
                if call.kind != "view":
                    column, _ = columns.setdefault(msgspec.msgpack.encode(call), (len(columns), call))
                    cells[row, column] += count  # type: ignore[assignment]
        self.table = tabulate([call for _, call in columns.values()])
        self.counts = csr_array((list(cells.values()), tuple(zip(*cells, strict=True))))
        self._known: dict[bytes, Floats] = {}

    def busy_seconds(self, model: GpuModel) -> Floats:
        # Most constants belong to other cards, and changing one of those changes nothing here.
        own = {"": model.generation(self.gpu)}, {"": model.devices[self.gpu.id]}
        key = msgspec.msgpack.encode(replace(model, generations=own[0], devices=own[1]))
        if key not in self._known:
            self._known[key] = self.counts @ self.table.per_call(self._kernel_seconds(model))
        return self._known[key]

    def seconds_by_kind(self, model: GpuModel) -> Floats:
        seconds, kinds = self._kernel_seconds(model), kinds_of(self.table, self.setting.tf32_matmul)
        columns = (self.table.per_call(seconds * (kinds == kind)) for kind in range(_KINDS))
        return np.column_stack([self.counts @ column for column in columns])

    def _kernel_seconds(self, model: GpuModel) -> Floats:
        *_, matmul, convolution = self.setting
        return gpu_costs(self.table, self.gpu, model, tf32_matmul=matmul, tf32_convolution=convolution).seconds


class Observations:
    def __init__(self, each: Sequence[Observation]) -> None:
        self.each = each
        self.seconds = np.array([observation.seconds for observation in each])
        members: dict[_Setting, list[int]] = defaultdict(list)
        for index, one in enumerate(each):
            flags = (one.phase.tf32_matmul, one.phase.tf32_convolution) if one.phase else (False, True)
            members[_Setting(one.gpu.id, one.gpu.watts, *flags)].append(index)
        self._batches = [(np.array(at), _Batch(setting, [each[i] for i in at])) for setting, at in members.items()]

    def busy_seconds(self, model: GpuModel) -> Floats:
        """How long the GPU works in each."""
        seconds = np.empty(len(self.each))
        for indices, batch in self._batches:
            seconds[indices] = batch.busy_seconds(model)
        return seconds

    def seconds_by_kind(self, model: GpuModel) -> Floats:
        """A column for each field of ``KernelDoubts``."""
        seconds = np.empty((len(self.each), _KINDS))
        for indices, batch in self._batches:
            seconds[indices] = batch.seconds_by_kind(model)
        return seconds
