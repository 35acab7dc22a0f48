"""The compiler's rules, on hand-made graphs."""

import itertools
from collections import Counter

import pytest
from dry_runs import Seen
from hypothesis import given
from hypothesis import strategies as st
from networks import assert_sound, moved_bytes, names, network, networks
from workloads import Trace, workload_of

from dryfit.hardware.resolve import resolve
from dryfit.predict.edits.compiling import compiled
from dryfit.predict.estimate import estimate, unmodelled_ops
from dryfit.predict.fusion import as_compiled
from dryfit.predict.fusion.min_cut import cheapest_cut
from dryfit.records.graph import FUSED, Scope

H100, CPU, MI300X = (resolve(name)[0] for name in ("h100", "aws:c7i.2xlarge", "mi300x"))
TPU = resolve("tpu-v5e")[0]
TENSOR_BYTES = 512 * 256 * 4


def on(machine, workload):
    return as_compiled(workload.captures[0], machine).phases[0].graph


def inference(build):
    trace = Trace()
    trace.scope = Scope("evaluation", "Net", compiled=True)
    build(trace)
    trace.end_span()
    return workload_of(trace.graph(), trains=False)


@given(networks, st.sampled_from([H100, CPU, TPU]))
def test_any_compiled_network_is_sound_and_keeps_its_products(workload, machine):
    (capture,) = workload.captures
    eager = capture.phases[0]
    edited = workload_of(compiled(eager).phase.graph)
    result = as_compiled(edited.captures[0], machine)
    assert_sound(result.phases[0])
    graph = result.phases[0].graph
    assert Counter(names(graph))["aten.mm"] == Counter(names(eager.graph))["aten.mm"]
    assert moved_bytes(graph) <= moved_bytes(eager.graph)
    assert not unmodelled_ops(result)


@given(st.data(), st.lists(st.integers(0, 9), min_size=1, max_size=7))
def test_the_cut_is_the_cheapest_that_separates(data, prices):
    costs, vertices = dict(enumerate(prices)), range(len(prices))
    edges = [pair for pair in itertools.combinations(vertices, 2) if data.draw(st.booleans())]
    sources, sinks = (data.draw(st.sets(st.sampled_from(vertices))) for _ in range(2))

    def separates(cut):
        reached = sources - set(cut)
        for tail, head in edges:
            reached |= {head} if tail in reached and head not in cut else set()
        return not reached & sinks

    cuts = (cut for size in range(len(prices) + 1) for cut in itertools.combinations(vertices, size))
    found = cheapest_cut(costs, edges, sources, sinks)
    assert separates(found)
    assert sum(map(costs.get, found)) == min(sum(map(costs.get, cut)) for cut in cuts if separates(cut))


def test_a_capture_is_compiled_once_and_only_if_it_asks():
    (eager,), (marked,) = network(["tanh"]).captures, network(["tanh"], compiled=True).captures
    assert as_compiled(eager, H100) is eager
    assert as_compiled(marked, H100) is as_compiled(marked, resolve("l4")[0]) is not marked


def test_a_tpu_compiles_whatever_the_script_says():
    graph = on(TPU, network(["tanh", "gate", "product"]))
    assert set(names(graph, "forward")) == {"aten.mm", FUSED}
    assert all(graph.scopes[op.scope].compiled and not graph.scopes[op.scope].replayed for op in graph.ops)


def test_steps_between_products_become_one_kernel_that_is_recomputed():
    graph = on(H100, network(["tanh", "gate", "centre", "cast", "product"], compiled=True))
    assert names(graph, "forward") == ["aten.mm", FUSED, "aten.mm"]
    turn = names(graph).index("aten.sin") + 1
    saved = [each for each in graph.buffers if each.allocated_at < turn < each.freed_at and each.kind == "activation"]
    # The second product's input and one more, where eager code keeps three.
    assert [each.size_bytes for each in saved] == [TENSOR_BYTES] * 2


def test_reading_a_value_breaks_the_graph():
    forward = names(on(H100, network(["tanh", "item", "tanh"], compiled=True)), "forward")
    assert forward == ["aten.mm", FUSED, "dryfit.to_host", FUSED]


def test_repeated_blocks_cost_what_they_would_one_by_one():
    def moved(blocks):
        return moved_bytes(on(H100, network(["gate", "product", "residual"], blocks=blocks, compiled=True)))

    assert moved(9) - moved(8) == moved(4) - moved(3) > 0


def test_compiling_saves_time_and_cuda_graphs_save_more():
    def seconds(machine, **scope):
        workload = network(["tanh", "gate", "softmax"], blocks=8, **scope)
        return estimate(workload, workload.captures[0], machine).step_seconds

    assert seconds(H100, compiled=True, replayed=True) < seconds(H100, compiled=True) < seconds(H100)
    assert seconds(CPU, compiled=True, replayed=True) == seconds(CPU, compiled=True) < seconds(CPU)


def test_the_pool_of_cuda_graphs_stays_taken_between_replays():
    def at_the_end(**scope):
        graph = on(H100, network(["gate", "product"], blocks=4, compiled=True, **scope))
        return sum(each.size_bytes for each in graph.buffers if each.allocated_at < each.freed_at == len(graph.ops))

    plain = Seen(as_compiled(network(["gate", "product"], blocks=4, compiled=True).captures[0], H100))
    assert at_the_end() < 0.6 * plain.peak_bytes
    assert at_the_end(replayed=True) == pytest.approx(plain.peak_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("filters", "groups", "machine", "channels_last"),
    [
        ((128, 128, 3, 3), 1, H100, True),
        ((128, 1, 3, 3), 128, H100, True),
        ((128, 4, 3, 3), 32, H100, False),
        ((128, 4, 3, 3), 32, CPU, True),
        ((128, 128, 3, 3), 1, MI300X, False),
    ],
)
def test_convolutions_go_channels_last_where_inductor_expects_a_gain(filters, groups, machine, channels_last):
    def build(trace):
        given = {"input": trace.tensor(8, 128, 16, 16, kind="weight"), "weight": trace.tensor(*filters, kind="weight")}
        trace.op("aten.convolution", given, trace.tensor(8, 128, 14, 14), groups=groups, stride=[1, 1])

    graph = on(machine, inference(build))
    assert (graph.calls[graph.ops[-1].call].outputs[0].strides[1] == 1) == channels_last
    copies = (1 + (filters[1] > 1)) * channels_last
    assert names(graph) == [FUSED] * copies + ["aten.convolution"]


@pytest.mark.parametrize(
    ("rows", "dtype", "machine", "columns"),
    [
        (4096, "bfloat16", H100, 5008),
        (8, "bfloat16", H100, 5001),
        (4096, "float32", H100, 5001),
        (4096, "bfloat16", CPU, 5001),
    ],
)
def test_products_are_padded_only_for_busy_tensor_cores(rows, dtype, machine, columns):
    def build(trace):
        trace.mm(*(trace.tensor(*shape, dtype=dtype, kind="weight") for shape in ((rows, 512), (512, 5001))))

    graph = on(machine, inference(build))
    assert graph.calls[graph.ops[-1].call].outputs[0].shape == (rows, columns)


def test_an_operator_of_an_unknown_form_stays_as_it_is():
    def build(trace):
        source = trace.tensor(8, 8, kind="weight")
        trace.op("aten.native_layer_norm", {"other": source}, trace.tensor(8, 8))
        trace.op("mylib.relu", {"self": source}, trace.tensor(8, 8), kind="pointwise")

    assert names(on(H100, inference(build))) == ["aten.native_layer_norm", "mylib.relu"]
