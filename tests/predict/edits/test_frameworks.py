"""Where a framework runs the loop, the edits are its settings."""

import pytest
from dry_runs import dry_run, write_script
from edited import assert_close, dead_uses

from dryfit.predict.edits.optimizer import fused_optimizer
from dryfit.predict.edits.precision import mixed_precision, tf32
from dryfit.predict.edits.syncs import without_syncs

TRAINER = """
import sys, transformers
settings = {"optim": "adamw_torch"}
if "edited" in sys.argv:
    settings = dict(optim="adamw_torch_fused", bf16=True, logging_nan_inf_filter=False)
    settings["accelerator_config"] = dict(non_blocking=True)
model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=2))
data = [dict.fromkeys(("input_ids", "labels"), torch.ones(512, dtype=torch.long))] * 4096
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=16, save_strategy="no", **settings)
transformers.Trainer(model, arguments, train_dataset=data).train()
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def training_step(self, batch):
        loss = self.layer(batch).sum()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

trainer = lightning.Trainer(max_epochs=2, gradient_clip_val=1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), DataLoader(torch.zeros(640, 8), 4))
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator, model = Accelerator(), nn.Linear(8, 8)
parts = model, torch.optim.SGD(model.parameters()), DataLoader(torch.zeros(640, 8), 4)
model, optimizer, loader = accelerator.prepare(*parts)
for batch in loader:
    accelerator.backward(model(batch).sum())
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: write_script(tmp_path, source)


def test_the_trainer(script):
    pytest.importorskip("transformers")
    plain, real = dry_run(script(TRAINER)), dry_run(script(TRAINER), "edited")
    phase, words = plain.phase, []
    for edit in (fused_optimizer, without_syncs, lambda phase: mixed_precision(phase, "bfloat16")):
        phase, change = edit(phase)
        words.append(change.edit)
        assert edit(real.phase) is None
    assert_close(phase, real, plain)
    assert not dead_uses(phase.graph)
    assert words[0] == 'set optim="adamw_torch_fused" in TrainingArguments (train.py:13)'
    assert "non_blocking=True" in words[1] and "logging_nan_inf_filter=False" in words[1]
    assert words[2] == "set bf16=True in TrainingArguments (train.py:13)"
    assert tf32(plain.phase).change.edit == "set tf32=True in TrainingArguments (train.py:13)"


def test_lightning(script):
    pytest.importorskip("lightning")
    phase = dry_run(script(LIGHTNING)).phase
    mixed, fused = mixed_precision(phase, "float16"), fused_optimizer(phase)
    assert mixed.change.edit == 'pass precision="16-mixed" to the Trainer (train.py:21)'
    assert fused.change.edit == "pass fused=True to Adam (train.py:19)"
    assert all(words in without_syncs(phase).change.edit for words in ("prog_bar", "pin_memory=True"))
    # Lightning would refuse to clip with both.
    assert fused_optimizer(mixed.phase) is None is mixed_precision(fused.phase, "bfloat16")


def test_accelerate(script):
    pytest.importorskip("accelerate")
    phase = dry_run(script(ACCELERATE)).phase
    assert mixed_precision(phase, "bfloat16").change.edit == 'pass mixed_precision="bf16" to Accelerator (train.py:7)'
    assert "DataLoaderConfiguration(non_blocking=True)" in without_syncs(phase).change.edit
