"""Hold back the garbage collector while libraries load or graphs are made, which saves a fifth of that time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL = gc.get_threshold()
_RELAXED = (5_000_000, *_USUAL[1:])


@contextmanager
def paused() -> Iterator[None]:
    """For a process that is not ours: it is left as it was found."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def relax() -> None:
    gc.set_threshold(*_RELAXED)


def resume() -> None:
    """What was made meanwhile is never examined, even at exit.

    From a script's first weight on, the collector decides when some tensors die, so it must run as it usually would.
    """
    if gc.get_threshold() == _RELAXED:
        gc.freeze()
        gc.set_threshold(*_USUAL)
