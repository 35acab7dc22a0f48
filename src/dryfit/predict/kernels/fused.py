"""The kernels that a compiler generates. Their operands are just what they load and store."""

from dryfit.predict.kernels.elementwise import TRANSCENDENTAL_FLOPS
from dryfit.predict.kernels.kernel import Family, Kernel, Rule, largest, total_bytes
from dryfit.predict.kernels.routine import Routine
from dryfit.records.graph import FUSED, Call

_BY_PATTERN = {
    "pointwise": (Family.ELEMENTWISE, Routine.GENERATED),
    "random": (Family.DROPOUT, Routine.GENERATED),
    "window": (Family.WINDOW, Routine.GENERATED),
    "scatter": (Family.INDEXING, Routine.GENERATED),
    "rows": (Family.REDUCTION, Routine.GENERATED_REDUCTION),
    "columns": (Family.REDUCTION, Routine.GENERATED_REDUCTION),
}


def _generated(call: Call) -> list[Kernel]:
    (family, routine), launches = _BY_PATTERN[call.attributes["pattern"]], call.attributes["launches"]
    moved_bytes, widest = total_bytes(call.inputs + call.outputs), largest(call)
    flops = call.attributes["steps"] + TRANSCENDENTAL_FLOPS * call.attributes["transcendentals"]
    work = moved_bytes / launches, flops / launches, launches
    return [Kernel(family, widest.dtype, *work, routine=routine, elements=widest.elements / launches)]


RULES: dict[str, Rule] = {FUSED: _generated}
