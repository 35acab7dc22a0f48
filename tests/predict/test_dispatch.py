import pytest
from workloads import Trace

from dryfit.hardware import catalog
from dryfit.hardware.calibration import Calibration, CpuCalibration
from dryfit.predict.cpu_constants import cpu_constants
from dryfit.predict.dispatch import dispatch_seconds
from dryfit.records.graph import Scope

UNIT_CPU = catalog.cpu_named("xeon-8488c")
COSTS = cpu_constants().dispatch


def seconds(*scopes, cpu=UNIT_CPU, calibration=None):
    trace = Trace()
    for trace.scope in scopes:
        trace.relu(trace.tensor(8))
    trace.end_span()
    return dispatch_seconds(trace.graph(), "step", cpu, calibration).sum()


def test_autograd_adds_to_an_op():
    assert seconds(Scope("forward")) - seconds(Scope("evaluation")) == pytest.approx(COSTS.graph_node_seconds)


def test_a_module_is_paid_for_once_however_many_ops_it_runs():
    first, second = Scope("evaluation", "net.0"), Scope("evaluation", "net.1")
    assert seconds(first, first, first, second) == pytest.approx(4 * COSTS.op_seconds + 2 * COSTS.module_seconds)


def test_each_backward_pass_pays_to_start():
    forward, backward = Scope("forward"), Scope("backward")
    apart, together = seconds(forward, backward, forward, backward), seconds(forward, forward, backward, backward)
    assert apart - together == pytest.approx(COSTS.pass_seconds)


def test_compiled_code_pays_only_to_launch_and_a_replayed_graph_nothing():
    assert seconds(Scope("forward", "net", compiled=True)) == COSTS.compiled_seconds
    assert seconds(Scope("forward", "net", compiled=True, replayed=True)) == 0


def test_a_list_costs_by_its_members():
    def foreach(members):
        trace = Trace()
        trace.op("aten._foreach_neg_", {f"self{each}": trace.tensor(8) for each in range(members)})
        trace.end_span()
        return dispatch_seconds(trace.graph(), "step", UNIT_CPU, None).sum()

    assert foreach(101) - foreach(1) == pytest.approx(100 * COSTS.list_member_seconds)


def test_a_faster_host_pays_less():
    scope, quick = Scope("forward"), catalog.cpu_named("ryzen-9-9950x")
    assert seconds(scope, cpu=quick) == pytest.approx(seconds(scope) / quick.scalar_speed)
    assert seconds(scope, calibration=Calibration(cpu=CpuCalibration(host=2))) == pytest.approx(seconds(scope) / 2)
