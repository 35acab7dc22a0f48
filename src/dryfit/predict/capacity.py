"""The largest batch that a device has room for."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec.structs import replace

from dryfit.hardware.specs import Machine
from dryfit.predict.batching.following import followed
from dryfit.predict.columns import buffer_columns
from dryfit.predict.edits.batch import with_batch
from dryfit.predict.fusion import as_compiled
from dryfit.predict.memory import live_peak_bytes, peaks
from dryfit.predict.widening import as_on_a_cpu
from dryfit.records.workload import Capture

Resized = Callable[[int], Capture]

_MOST_SAMPLES = 1 << 24
# Fragmentation makes sizes this close fit or fail by chance, so it is not worth another replay to tell them apart.
_CLOSE_ENOUGH = 0.03


def largest_batch(capture: Capture, machine: Machine, usable_bytes: float) -> int | None:
    """The samples in one pass at which ``Estimate.needed_bytes`` is still within ``usable_bytes``.

    The answer has itself been replayed, and may be a little under the largest. It is 0 if not even one sample fits,
    and ``None`` if the batch cannot be followed. Evaluation's batch is taken to grow in proportion.
    """
    capture = capture if machine.gpu else as_on_a_cpu(capture)
    found = followed(capture.phases[0].graph) if len(capture.phases) == 1 else None
    if found is None or not found.through_evaluation:
        return None
    written = found.samples

    @cache
    def resized(samples: int) -> Capture:
        if samples == written:
            return as_compiled(capture, machine)
        return as_compiled(replace(capture, phases=(with_batch(capture.phases[0], samples),)), machine)

    def excess_of(make: Resized) -> Callable[[int], float]:
        return lambda samples: peaks(make(samples), machine, None, usable_bytes).needed_bytes - usable_bytes

    as_written = peaks(resized(written), machine, None, usable_bytes)
    room_bytes = usable_bytes - (as_written.needed_bytes - as_written.reserved_bytes)
    fits = written if as_written.needed_bytes <= usable_bytes else 0
    rough = resized if resized(written) is capture else _extrapolated(resized, written)
    most, sample_bytes = _bound(lambda samples: live_peak_bytes(rough(samples).phases[0]) - room_bytes, written)
    likely = _search(excess_of(rough), fits, most, sample_bytes)
    if not likely or excess_of(resized)(likely) <= 0:
        return likely
    return _search(excess_of(resized), fits, likely - 1, sample_bytes)


def _extrapolated(resized: Resized, written: int) -> Resized:
    """Compiling again for each size is slow. Two sizes show how each of the compiler's buffers grows."""
    capture = resized(written)
    (phase,) = capture.phases
    small, large = (buffer_columns(each.phases[0].graph.buffers) for each in (capture, resized(2 * written)))
    if not np.array_equal(small.allocated_at, large.allocated_at):
        return resized

    @cache
    def rough(samples: int) -> Capture:
        added = (large.size_bytes - small.size_bytes) * (samples - written) // written
        buffers = small.with_sizes(np.maximum(small.size_bytes + added, 0))
        return replace(capture, phases=(replace(phase, graph=replace(phase.graph, buffers=buffers)),))

    return rough


def _bound(excess_bytes: Callable[[int], float], start: int) -> tuple[int, float]:
    """The most samples whose tensors alone have room, and the bytes that one more adds there.

    The peak is convex in the batch, so a secant extended beyond its two points never stops short of the answer.
    """
    last, samples = 2 * start, start
    while True:
        slope = (excess_bytes(last) - excess_bytes(samples)) / (last - samples)
        if slope > 0:
            guess = math.floor(samples - excess_bytes(samples) / slope)
        else:
            guess = 0 if excess_bytes(samples) > 0 else 8 * max(last, samples)
        guess = min(guess, _MOST_SAMPLES)
        if guess < 1 or guess == samples or (slope > 0 and excess_bytes(guess) <= 0):
            return max(guess, 0), max(slope, 1)
        last, samples = samples, guess


def _search(excess_bytes: Callable[[int], float], fits: int, most: int, sample_bytes: float) -> int:
    """Step down from the bound by what each replay lacks, and by more each time. Then bisect."""
    fails, step = most + 1, max(1, math.floor(most * _CLOSE_ENOUGH))
    while fails - fits > max(1, fails * _CLOSE_ENOUGH):
        samples = max(fails - step, (fits + fails) // 2)
        if (lack_bytes := excess_bytes(samples)) <= 0:
            fits, step = samples, fails
        else:
            fails, step = samples, max(2 * step, math.ceil(lack_bytes / sample_bytes))
    return fits
