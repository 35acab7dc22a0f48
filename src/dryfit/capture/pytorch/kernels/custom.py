"""Look inside the operators that scripts and libraries define in Python, with `custom_op` or `triton_op`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from dryfit.capture.pytorch.libraries.device import NeedsGpu
from dryfit.instrument.trace import Trace


def python_body(operator: OpOverload) -> Callable[..., Any] | None:
    """What it runs on a GPU."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    bodies = getattr(definitions.get(operator._schema.name), "_backend_fns", {})
    body: Callable[..., Any] | None = bodies.get("cuda") or bodies.get(None)
    return body


def run_body(
    body: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], simulator: Any, trace: Trace
) -> Any:
    """Record the body's own ops. NotImplemented if it needs real tensors, as a compiled extension does."""
    start = trace.position
    try:
        # The simulator is off while it handles an op, and so are the keys on which kernels are chosen.
        with torch.overrides.enable_reentrant_dispatch(), torch.no_grad(), simulator:
            return body(*args, **kwargs)
    except NeedsGpu:
        raise
    except Exception:
        trace.rewind(start)
        return NotImplemented
