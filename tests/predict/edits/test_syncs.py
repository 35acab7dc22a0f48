from dry_runs import dry_run, write_script
from edited import assert_close

from dryfit.predict.edits.syncs import without_syncs
from dryfit.records.graph import TO_DEVICE

SCRIPT = """
import sys
edited = "edited" in sys.argv
loader = DataLoader(TensorDataset(torch.zeros(8192, 4096)), 256, pin_memory=edited)
model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))).cuda()
optimizer, total = torch.optim.SGD(model.parameters()), torch.zeros((), device="cuda") if edited else 0
for step, (batch,) in enumerate(loader):
    output = model(batch.to("cuda", non_blocking=edited))
    loss = output.sum()
    total += loss.detach() if edited else loss.item()
    loss.backward()
    optimizer.step()
    scores = output.detach()[:, 0].to("cpu", non_blocking=edited)
    if not edited:
        print(loss)
        torch.cuda.synchronize()
    if step % 16 == 15:
        print(loss.tolist())
"""


def syncs_in(graph):
    return [graph.calls[op.call].attributes["site"] for op in graph.ops if graph.calls[op.call].syncs]


def test_it_predicts_the_edited_script_and_names_each_line(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    plain, real = dry_run(script), dry_run(script, "edited")
    edit = without_syncs(plain.phase)
    assert_close(edit.phase, real, plain)
    assert set(syncs_in(edit.phase.graph)) == set(syncs_in(real.graph))
    for line in (8, 12, 14, 17, 19, 20):
        assert f"train.py:{line}" in edit.change.edit
    assert "train.py:22" not in edit.change.edit
    assert not edit.change.changes_numerics
    assert without_syncs(edit.phase) is None is without_syncs(real.phase)


def test_waits_that_the_script_depends_on_stay(tmp_path):
    source = """
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x[: x.count_nonzero().item()])

    model = Model(8, 8).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
    for _ in range(100):
        state = torch.ones(4, 8).pin_memory().to("cuda", non_blocking=True)
        for _ in range(2):
            action = model(state).argmax().item()
        loss = model(state).sum()
        if loss.item() > 100:
            continue
        finite = bool(loss.isfinite())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    seen = dry_run(write_script(tmp_path, source))
    assert len(set(syncs_in(seen.graph))) >= 5
    assert without_syncs(seen.phase) is None
    batches = [call for call in seen.calls(TO_DEVICE) if call.inputs[0].shape == (4, 8)]
    assert [call.attributes["pinned"] for call in batches] == [True]
