import pytest
from dry_runs import dry_run, write_script
from edited import assert_close, dead_uses
from msgspec.structs import replace
from workloads import workload_of

from dryfit.predict.edits.optimizer import fused_optimizer
from dryfit.records.integrity import first_flaw

SCRIPT = """
import sys
fused = {"fused": True} if "fused" in sys.argv else {}
model = nn.Sequential(*(nn.Linear(size, size) for size in [4096] * 7)).cuda()
weights = [list(layer.parameters()) for layer in model]
optimizers = [
    torch.optim.AdamW([{"params": weights[0] + weights[1]}, {"params": weights[2], "weight_decay": 0}], **fused),
    torch.optim.Adam(weights[3], amsgrad=True, **fused or {"foreach": False}),
    torch.optim.RMSprop(weights[4]),
    torch.optim.SGD(weights[5], momentum=0.9, weight_decay=0.1, **fused or {"foreach": True}),
    torch.optim.Adagrad(weights[6], **fused),
]
for _ in range(100):
    model(torch.zeros(64, 4096, device="cuda")).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("optimizers"), SCRIPT)
    return dry_run(script), dry_run(script, "fused")


def fused_calls(graph):
    calls = (graph.calls[op.call] for op in graph.ops)
    return [(call.name, [(each.name, each.shape) for each in call.inputs]) for call in calls if "_fused_" in call.name]


def test_it_predicts_the_edited_script(runs):
    plain, real = runs
    edit = fused_optimizer(plain.phase)
    assert_close(edit.phase, real, plain, time=0.01, memory=0.01)
    assert fused_calls(edit.phase.graph) == fused_calls(real.graph)
    assert not dead_uses(edit.phase.graph)
    assert fused_optimizer(edit.phase) is None is fused_optimizer(real.phase)


def test_a_file_whose_optimizer_names_no_buffer_is_damaged(runs):
    graph = runs[0].graph
    optimizers = (replace(graph.sites.optimizers[0], groups=((len(graph.buffers),),)),)
    damaged = replace(graph, sites=replace(graph.sites, optimizers=optimizers))
    assert "an optimizer names a buffer" in first_flaw(workload_of(damaged))


def test_the_words_name_each_optimizer_that_can_fuse(runs):
    change = fused_optimizer(runs[0].phase).change
    assert "AdamW (" in change.edit and "train.py:11)" in change.edit
    assert "SGD in place of foreach=True" in change.edit
    assert "RMSprop" not in change.edit
    assert not change.changes_numerics
