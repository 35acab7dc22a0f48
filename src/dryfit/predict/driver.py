"""What it costs the host to hand each op to a GPU: the driver and its libraries."""

import numpy as np

from dryfit.predict.constants import constants
from dryfit.predict.kernels.kernel import ATTENTION, CONVOLUTIONS, Family
from dryfit.predict.memo import by_identity
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats, kernel_table
from dryfit.records.graph import Activity, Graph


@by_identity(96)
def driver_seconds(graph: Graph, activity: Activity) -> Floats:
    """For each op of the schedule, on a core of scalar speed 1. A library plans a repeated kernel only once."""
    schedule, table, model = schedule_of(graph, activity), kernel_table(graph), constants().dispatch
    cublas = model.cublas_seconds * table.among(Family.MATMUL, *ATTENTION)
    cudnn = model.cudnn_seconds * table.among(*CONVOLUTIONS)
    batch_norms: Floats = model.cudnn_seconds * np.array(["batch_norm" in call.name for call in graph.calls])
    per_call = table.per_call(model.launch_seconds * table.launches + cublas + cudnn) + batch_norms
    seconds: Floats = schedule.per_op(per_call) * ~schedule.on_host
    return seconds
