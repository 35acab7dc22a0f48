from edited import dead_uses
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from workloads import Trace, workload_of

from dryfit.predict.edits.precision import mixed_precision
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import Scope
from dryfit.records.integrity import first_flaw

QUICK = settings(derandomize=True, max_examples=150, deadline=None)


@st.composite
def graphs(draw):
    trace = Trace()
    alive = [trace.tensor(8, 8, kind="weight")]
    for _ in range(draw(st.integers(1, 3))):
        for action in draw(st.lists(st.sampled_from(["mm", "relu", "free", "work", "turn"]), max_size=12)):
            one, other = draw(st.sampled_from(alive)), draw(st.sampled_from(alive))
            if action in ("mm", "relu"):
                alive.append(trace.mm(one, other) if action == "mm" else trace.relu(one))
            elif action == "free" and one is not alive[0]:
                alive.remove(one)
                trace.free(one)
            elif action == "work":
                trace.host_work(cpu_seconds=1.0)
            elif action == "turn":
                trace.scope = Scope(draw(st.sampled_from(["forward", "backward", "other", "optimizer"])))
        trace.end_span(repeats=2.0)
    return trace.graph()


def staged(rewriter, op, copies):
    """The op, after this many copies in a row of its first input."""
    call, ops = rewriter.calls[op.call], []
    source = Tensor(op.inputs[0], call.inputs[0])
    for _ in range(copies):
        copy = source._replace(buffer=rewriter.new_buffer(256))
        ops.append(rewriter.new_op("aten.clone", op.scope, [source], [copy]))
        source = copy
    return [*ops, replace(op, inputs=(source.buffer, *op.inputs[1:]))]


@QUICK
@given(graphs(), st.data())
def test_any_rewriting_is_sound(graph, data):
    rewriter, counts = Rewriter(graph), [data.draw(st.integers(0, 3)) for _ in graph.ops]
    for position in data.draw(st.permutations(range(len(graph.ops)))):
        count = counts[position]
        rewriter.replace_op(position, staged(rewriter, graph.ops[position], count - 1) if count else ())
    new = rewriter.finish()
    assert first_flaw(workload_of(new)) is None
    assert not dead_uses(new)
    assert all(each.freed_at - each.allocated_at == 2 for each in new.buffers[len(graph.buffers) :])
    for before, after in zip(graph.spans, new.spans, strict=True):
        assert after.stop - after.start == sum(counts[before.start : before.stop])
        assert [work.before_op for work in after.host_work] == [sum(counts[: w.before_op]) for w in before.host_work]


@QUICK
@given(graphs())
def test_replacing_each_op_by_itself_changes_nothing(graph):
    rewriter = Rewriter(graph)
    for position in range(len(graph.ops)):
        rewriter.replace_op(position, rewriter.ops_at(position))
    assert rewriter.finish() == graph


@QUICK
@given(graphs())
def test_autocast_leaves_any_graph_sound(graph):
    edit = mixed_precision(workload_of(graph).captures[0].phases[0], "bfloat16")
    new = edit.phase.graph if edit else graph
    assert first_flaw(workload_of(new)) is None
    assert not dead_uses(new)
    forward = (new.calls[op.call] for op in new.ops if new.scopes[op.scope].role == "forward")
    assert all(each.dtype == "bfloat16" for call in forward if call.name == "aten.mm" for each in call.inputs)


def test_a_replaced_ops_input_outlasts_its_copies_and_its_result_comes_after_them():
    trace = Trace()
    source = trace.tensor(8, 8)
    result = trace.relu(source)
    trace.free(source)
    trace.relu(result)
    trace.end_span()
    rewriter = Rewriter(trace.graph())
    rewriter.replace_op(0, staged(rewriter, rewriter.graph.ops[0], 2))
    buffers = rewriter.finish().buffers
    assert (buffers[source.buffer].freed_at, buffers[result.buffer].allocated_at) == (3, 2)
