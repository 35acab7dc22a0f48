"""How far each kernel's predicted time may be off. Some kinds are better known than others."""

import numpy as np
from msgspec.structs import astuple, replace

from dryfit.hardware.specs import Gpu
from dryfit.predict.gpu.model import GpuModel, KernelDoubts
from dryfit.predict.kernels.kernel import ATTENTION, CONVOLUTIONS, Family
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.table import Floats, Indices, KernelTable

_PLAIN_SWEEPS = (Routine.VECTORISED, Routine.CASTING)
_GENERATED = (Routine.GENERATED, Routine.GENERATED_REDUCTION)


def kinds_of(table: KernelTable, tf32_matmul: bool) -> Indices:
    """For each kernel, a field of ``KernelDoubts``. The first that matches counts."""
    products, convolutions = table.among(Family.MATMUL), table.among(*CONVOLUTIONS)
    rare_type = table.has_precision("fp64") | table.has_precision("fp8") | table.has_precision("int8")
    rare_family = table.among(Family.RECURRENT, Family.NUMERICAL, Family.INDEXING)
    kinds = {
        "unmeasured": (table.is_unmeasured > 0) | rare_family | rare_type & products,
        "fp32_products": products & table.has_precision("fp32") & (not tf32_matmul),
        "tensor_products": products,
        "narrow_convolutions": table.among(Family.DEPTHWISE) | convolutions & (table.batch > 1),
        "convolutions": convolutions,
        "attention": table.among(*ATTENTION),
        "generated": np.isin(table.routine, _GENERATED),
        "plain_sweeps": np.isin(table.routine, _PLAIN_SWEEPS),
    }
    field = KernelDoubts.__struct_fields__.index
    return np.select(list(kinds.values()), [field(name) for name in kinds], field("other_sweeps"))


def doubts(kinds: Indices, model: GpuModel, gpu: Gpu) -> Floats:
    assumed = dict.fromkeys(model.generation(gpu).assumed_rates, model.assumed_rate_doubt)
    found: Floats = np.array(astuple(replace(model.doubts, **assumed)))[kinds]
    return found
