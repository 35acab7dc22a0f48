"""An edit, made just as it is worded, does what the plan said of it."""

import pytest
from dry_runs import PRELUDE

import dryfit
from dryfit.predict.edits.batch import micro_batches
from dryfit.predict.edits.recomputation import recomputed

LOOP = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SEGMENTER = """
model = nn.Conv2d(3, 1, 3, padding=1).cuda()
def loss():
    p, y = model(torch.rand(12, 3, 32, 32).cuda()).sigmoid(), torch.rand(12, 1, 32, 32).cuda()
    return {}
"""
PRETRAINED = """
import transformers
config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=100, use_cache=False)
model = transformers.GPT2LMHeadModel(config).cuda().eval()
def loss():
    tokens = torch.ones(6, 512, dtype=torch.long).cuda()
    return model(tokens, labels=tokens).loss
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    def training_step(self, batch):
        return self.net(batch[0]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
batches = DataLoader(TensorDataset(torch.randn(400, 8)), batch_size=4)
lightning.Trainer(max_epochs=1, logger=False).fit(torch.compile(Model()), batches)
"""


@pytest.fixture
def phase_of(tmp_path):
    def capture(source):
        (tmp_path / "train.py").write_text(PRELUDE + source)
        return dryfit.plan(tmp_path / "train.py", on="l4", every_edit=False).workload.captures[0].phases[0]

    return capture


@pytest.mark.parametrize(
    ("loss", "splits"),
    [
        ("0.5 * (p - y).abs().mean() + F.mse_loss(p, y) / 3", True),
        ("1 - 2 * (p * y).sum() / (p.sum() + y.sum())", False),
        ("F.mse_loss(p, y).sqrt()", False),
    ],
)
def test_only_a_sum_over_samples_keeps_its_numerics_in_micro_batches(phase_of, loss, splits):
    change = micro_batches(phase_of(SEGMENTER.format(loss) + LOOP), 2).change
    assert change.changes_numerics != splits
    assert "divide the loss by 2" in change.edit


def test_a_model_left_in_eval_mode_is_told_to_train(phase_of):
    pytest.importorskip("transformers")
    change = recomputed(phase_of(PRETRAINED + LOOP)).change
    assert "model.gradient_checkpointing_enable() and model.train()" in change.edit
    assert change.changes_numerics
    edited = phase_of(PRETRAINED + "model.gradient_checkpointing_enable()\nmodel.train()" + LOOP)
    assert any(scope.role == "recompute" for scope in edited.graph.scopes)


def test_lightning_takes_a_compiled_model(phase_of):
    pytest.importorskip("lightning")
    scopes = [scope for scope in phase_of(LIGHTNING).graph.scopes if scope.role == "forward" and scope.module]
    assert scopes
    assert all(scope.compiled for scope in scopes)
