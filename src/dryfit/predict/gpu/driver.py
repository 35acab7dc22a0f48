"""What it costs the host to hand each op to a GPU: the driver and its libraries."""

import numpy as np

from dryfit.predict.gpu.model import Driver
from dryfit.predict.kernels.kernel import ATTENTION, CONVOLUTIONS, Family
from dryfit.predict.kernels.routine import Routine
from dryfit.predict.memo import by_identity
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats, kernel_table
from dryfit.records.graph import Activity, Graph

_OTHERS_BY_CUDNN = (
    *(Routine.BATCH_NORM, Routine.BATCH_NORM_LAST, Routine.FROZEN_NORM, Routine.FROZEN_NORM_LAST),
    *(Routine.DEPTHWISE, Routine.DEPTHWISE_LAST, Routine.DEPTHWISE_GRADIENT, Routine.DEPTHWISE_GRADIENT_LAST),
)


@by_identity(256)
def driver_seconds(graph: Graph, activity: Activity, model: Driver) -> Floats:
    """For each op of the schedule, on a core of scalar speed 1. A library plans a repeated kernel only once."""
    schedule, table = schedule_of(graph, activity), kernel_table(graph)
    cublas = model.cublas_seconds * table.among(Family.MATMUL, *ATTENTION)
    cudnn = model.cudnn_seconds * (table.among(*CONVOLUTIONS) | np.isin(table.routine, _OTHERS_BY_CUDNN))
    seconds: Floats = schedule.per_op(table.per_call(model.launch_seconds * table.launches + cublas + cudnn))
    return seconds * ~schedule.on_host
