"""What it costs the host to issue each op: Python, modules, autocast, autograd, the optimizer and the dispatcher."""

from typing import get_args

import numpy as np
from msgspec.structs import astuple

from dryfit.hardware.calibration import Calibration
from dryfit.hardware.specs import Cpu
from dryfit.predict.cpu_constants import Dispatch, cpu_constants
from dryfit.predict.memo import by_identity
from dryfit.predict.schedule import schedule_of
from dryfit.predict.table import Floats, Indices, Mask
from dryfit.records.graph import Activity, Call, Graph, Role, Scope

_ROLES = get_args(Role)


def dispatch_seconds(graph: Graph, activity: Activity, cpu: Cpu, calibration: Calibration | None) -> Floats:
    """For each op of the schedule."""
    return _at_unit_speed(graph, activity) / (cpu.scalar_speed * (calibration.cpu.host if calibration else 1))


@by_identity(256)
def _at_unit_speed(graph: Graph, activity: Activity) -> Floats:
    # Not with @, which at this size wakes BLAS's threads and leaves them spinning.
    seconds: Floats = np.einsum("e,eo->o", astuple(cpu_constants().dispatch), host_events(graph, activity))
    return seconds


def host_events(graph: Graph, activity: Activity) -> Floats:
    """A row for each field of ``Dispatch``: how often each op of the schedule pays it."""
    schedule = schedule_of(graph, activity)
    role, module = _labels(graph.scopes).take(schedule.scope, axis=1)
    traits = np.array([*map(_traits, graph.calls), (0, 0, 0, 0)], np.int32)
    is_view, is_kernel, is_cast, members = traits.T.take(schedule.call, axis=1)
    eager = ~schedule.compiled
    is_op = (is_view + is_kernel) * eager
    events = {
        "view_seconds": is_view * eager,
        "op_seconds": is_kernel * eager,
        "graph_node_seconds": is_op * _among(role, "forward", "recompute"),
        "backward_seconds": is_op * _among(role, "backward"),
        "optimizer_seconds": is_op * _among(role, "optimizer"),
        "list_member_seconds": members,
        "cast_seconds": is_cast * eager,
        "module_seconds": is_op * _changes(module) * _among(role, "forward", "recompute", "evaluation"),
        "pass_seconds": _changes(role) * _among(role, "backward", "optimizer"),
        "compiled_seconds": is_kernel * schedule.compiled,
    }
    counts = np.array([events[name] for name in Dispatch.__struct_fields__], np.float64)
    counts[:, schedule.replayed] = 0
    return counts


@by_identity(64)
def _labels(scopes: tuple[Scope, ...]) -> Indices:
    """A row of roles and one of modules, as numbers. The last column is for a schedule's blank op."""
    modules = {name: index for index, name in enumerate({each.module for each in scopes})} | {"": -1}
    return np.array(
        [[*(_ROLES.index(each.role) for each in scopes), -1], [*(modules[each.module] for each in scopes), -1]]
    )


@by_identity(16384)
def _traits(call: Call) -> tuple[bool, bool, bool, int]:
    takes_lists = call.name.startswith(("aten._foreach_", "aten._fused_adam", "aten._fused_sgd", "aten._amp_foreach"))
    members = len(call.inputs + call.outputs) if takes_lists else 0
    return call.kind == "view", call.kind != "view", call.kind != "view" and call.name == "aten._to_copy", members


def _among(role: Indices, *roles: Role) -> Mask:
    return np.array([*(each in roles for each in _ROLES), False]).take(role)


def _changes(labels: Indices) -> Mask:
    changes: Mask = labels != np.roll(labels, 1)
    return changes
