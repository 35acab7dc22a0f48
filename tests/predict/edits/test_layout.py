import itertools

import pytest
import torch
from edited import assert_close, dead_uses, job
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.instrument.calls import operand
from dryfit.predict.edits.layout import channels_last
from dryfit.predict.edits.layout_strides import Layout, has_strides, is_channels_last, laid_out
from dryfit.predict.edits.optimizer import fused_optimizer
from dryfit.predict.edits.precision import mixed_precision
from dryfit.records.graph import Call

EDITS = {
    "channels_last": channels_last,
    "fused": fused_optimizer,
    "float16": lambda phase: mixed_precision(phase, "float16"),
    "bfloat16": lambda phase: mixed_precision(phase, "bfloat16"),
}
QUICK = settings(derandomize=True, max_examples=200, deadline=None)
shapes = st.lists(st.integers(1, 4), min_size=4, max_size=4)
orders = st.permutations(range(4))


def test_it_predicts_the_edited_script():
    edit, real = channels_last(job("convnet").phase), job("convnet", "channels_last")
    assert_close(edit.phase, real, job("convnet"), time=0.01, memory=0.01)
    assert kernels(edit.phase.graph) == kernels(real.graph)
    assert ".reshape()" in edit.change.edit and not edit.change.changes_numerics
    assert channels_last(edit.phase) is None is channels_last(real.phase)


def kernels(graph):
    calls = (graph.calls[op.call] for op in graph.ops if graph.scopes[op.scope].role in ("forward", "backward"))
    return [(call.name, call.outputs) for call in calls if call.kind != "view"]


@pytest.mark.parametrize(
    ("model", "edits"),
    [("convnet", ("channels_last", "bfloat16")), ("depthwise", ("channels_last", "float16", "fused"))],
)
def test_edits_compose_in_any_order(model, edits):
    for order in itertools.permutations(edits):
        phase = job(model).phase
        for name in order:
            phase = EDITS[name](phase).phase
        assert_close(phase, job(model, *edits), job(model))
        assert not dead_uses(phase.graph)


def test_a_model_with_no_convolution_is_left_alone():
    assert channels_last(job("lstm").phase) is None


def tensor(shape, order):
    return torch.empty_permuted(shape, order)


@QUICK
@given(shapes, orders)
def test_formats_are_told_as_torch_tells_them(shape, order):
    found = torch._prims_common.suggest_memory_format(tensor(shape, order))
    assert is_channels_last(operand(tensor(shape, order))) == (found == torch.channels_last)


@QUICK
@given(st.lists(st.integers(2, 4), min_size=4, max_size=4), orders, orders, st.sets(st.integers(0, 3)))
def test_pointwise_results_are_laid_out_as_torch_does(shape, first, second, broadcast):
    one, other = tensor(shape, first), tensor([1 if n in broadcast else size for n, size in enumerate(shape)], second)
    call = Call("aten.add", (operand(one), operand(other)), kind="pointwise")
    assert laid_out(call, operand(torch.empty(shape))).strides == (one + other).stride()


@QUICK
@given(shapes, orders, st.integers(0, 3), st.integers(0, 3), st.sampled_from(["flatten", "transpose", "slice"]))
def test_a_view_gets_torchs_strides_or_is_refused_as_torch_refuses(shape, order, one, other, how):
    def view(whole):
        if how == "flatten":
            return whole.view(whole.flatten(min(one, other), max(one, other)).shape)
        return whole.transpose(one, other) if how == "transpose" else whole.movedim(one, 0)[::2]

    old, new = torch.empty(shape), tensor(shape, order)
    strides = Layout(tuple(shape), old.stride(), new.stride()).view(operand(view(old)))
    if strides is None:
        with pytest.raises(RuntimeError, match="view size"):
            view(new)
    else:
        assert has_strides(operand(view(new)), strides)
