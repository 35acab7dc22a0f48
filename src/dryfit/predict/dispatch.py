"""What it costs the host to issue each op: Python, autograd and the dispatcher."""

import numpy as np

from dryfit.hardware.calibration import Calibration
from dryfit.hardware.specs import Cpu
from dryfit.predict.constants import constants
from dryfit.predict.memo import by_identity
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats, kernel_table
from dryfit.records.graph import Activity, Graph

# Only operators on lists have more operands than this.
_ORDINARY_OPERANDS = 12


def dispatch_seconds(graph: Graph, activity: Activity, cpu: Cpu, calibration: Calibration | None) -> Floats:
    """For each op of the schedule."""
    return _at_unit_speed(graph, activity) / cpu.scalar_speed


@by_identity(96)
def _at_unit_speed(graph: Graph, activity: Activity) -> Floats:
    schedule, table, model = schedule_of(graph, activity), kernel_table(graph), constants().dispatch
    launches = table.per_call(table.launches)
    operands = np.array([len(call.inputs) + len(call.outputs) for call in graph.calls])
    lists = model.list_member_seconds * np.maximum(operands - _ORDINARY_OPERANDS, 0)
    eager = np.where(launches > 0, model.op_seconds, model.view_seconds) + lists
    compiled = model.compiled_seconds * (launches > 0) + lists
    return np.where(schedule.compiled, schedule.per_op(compiled), schedule.per_op(eager))
