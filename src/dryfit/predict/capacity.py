"""The largest batch that a device has room for."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from dryfit.hardware.specs import Machine
from dryfit.predict.edits.batch import batch_size, with_batch
from dryfit.predict.fusion import as_compiled
from dryfit.predict.memory import live_peak_bytes, peaks
from dryfit.predict.widening import as_on_a_cpu
from dryfit.records.workload import Capture

LARGEST_SAMPLES = 1 << 24
# Fragmentation makes sizes this close fit or fail by chance, so it is not worth another replay to tell them apart.
_CLOSE_ENOUGH = 1.03
_MOST_GUESSES = 3


def largest_batch(capture: Capture, machine: Machine, usable_bytes: float) -> int | None:
    """The samples in one pass at which ``Estimate.needed_bytes`` is still within ``usable_bytes``.

    The answer has itself been replayed, and may be a little under the largest. It is 0 if not even one sample fits,
    and ``None`` if the batch cannot be followed. Evaluation's batch is taken to grow in proportion.
    """
    capture = capture if machine.gpu else as_on_a_cpu(capture)
    written = batch_size(capture.phases[0]) if len(capture.phases) == 1 else None
    if written is None or with_batch(capture.phases[0], written) is None:
        return None

    @cache
    def resized(samples: int) -> Capture:
        return as_compiled(replace(capture, phases=(with_batch(capture.phases[0], samples),)), machine)

    return _search(
        lambda samples: live_peak_bytes(resized(samples).phases[0]),
        lambda samples: peaks(resized(samples), machine, None, usable_bytes).needed_bytes,
        usable_bytes,
        written,
    )


def _search(live: Callable[[int], int], needed: Callable[[int], int], usable_bytes: float, start: int) -> int:
    """Live tensors are cheap to count, so they guide the first replays. Bisection does the rest."""
    fits, fails = 0, _most_within(live, usable_bytes, start) + 1
    overhead_bytes, guesses = 0, 0
    while fails > max(fits + 1, fits * _CLOSE_ENOUGH):
        if fits or guesses >= _MOST_GUESSES:
            samples = (fits + fails) // 2
        else:
            samples = min(max(_most_within(live, usable_bytes - overhead_bytes, fails - 1), 1), fails - 1)
        overhead_bytes, guesses = needed(samples) - live(samples), guesses + 1
        if live(samples) + overhead_bytes <= usable_bytes:
            fits = samples
        else:
            fails = samples
    return fits


def _most_within(live: Callable[[int], int], limit_bytes: float, start: int) -> int:
    """The peak is convex in the batch, so secants taken from above close in on the answer without passing it."""
    high = start
    while live(high) <= limit_bytes:
        if high >= LARGEST_SAMPLES:
            return LARGEST_SAMPLES
        high = min(8 * high, LARGEST_SAMPLES)
    higher = 2 * high
    while high > 0 and live(high) > limit_bytes:
        slope = (live(higher) - live(high)) / (higher - high)
        high, higher = min(int(high - (live(high) - limit_bytes) / slope), high - 1) if slope > 0 else 0, high
    return max(high, 0)
