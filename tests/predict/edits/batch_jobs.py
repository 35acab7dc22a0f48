"""Training jobs for test_batch.py: `batch_jobs.py MODEL BATCH ACCUMULATION`.

Many sizes are 16 or 64 on purpose, since those are the batches that the tests start from.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

NAME, BATCH, ACCUMULATION = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def convnet():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3, 64), *block(64, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 64))
    return model, lambda: F.cross_entropy(model(torch.randn(BATCH, 3, 64, 64).to(DEVICE)), integers(64, BATCH))


class Gpt(nn.Module):
    """With attention written out, so that the batch is folded with the heads."""

    def __init__(self, width=1024, length=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(8192, width), nn.Embedding(length, width)
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("future", torch.ones(length, length).triu(1).bool())

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        q, k, v = (each.unflatten(-1, (16, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        weights = (q @ k.mT).masked_fill(self.future, -torch.inf).softmax(-1)
        return F.linear(x + self.out((weights @ v).transpose(1, 2).flatten(2)), self.tokens.weight)


def gpt():
    model = Gpt()

    def loss():
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.cross_entropy(model(integers(8192, BATCH, 64)).flatten(0, 1), integers(8192, BATCH * 64))

    return model, loss


def llama():
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    model.gradient_checkpointing_enable()
    return model, lambda: model(ids := integers(1000, BATCH, 256), labels=ids).loss


class Lstm(nn.Module):
    """Time comes first, and the initial state is made inside the layer."""

    def __init__(self):
        super().__init__()
        self.tokens, self.layers, self.head = nn.Embedding(4096, 512), nn.LSTM(512, 512, 2), nn.Linear(512, 4096)

    def forward(self, ids):
        return self.head(self.layers(self.tokens(ids))[0])


def lstm():
    model = Lstm()
    return model, lambda: F.cross_entropy(model(integers(4096, 64, BATCH)).flatten(0, 1), integers(4096, 64 * BATCH))


def contrastive():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def loss():
        left, right = (F.normalize(model(torch.randn(BATCH, 64).to(DEVICE))) for _ in range(2))
        return F.cross_entropy(left @ right.T, torch.arange(BATCH, device=DEVICE))

    return model, loss


def dropping():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
    return model, lambda: model(torch.randn(BATCH, 64).to(DEVICE)).mean()


def resident():
    """Batches are cut from a dataset on the device, and evaluation comes first with larger ones."""
    model, data = nn.Linear(64, 64).to(DEVICE), torch.randn(6400, 64, device=DEVICE)
    with torch.no_grad():
        for start in range(0, 6400, 128):
            model(data[start : start + 128])
    return model, lambda: model(data[:BATCH]).mean()


class Chunked(nn.Linear):
    def forward(self, batch):
        rows = (batch * 2).flatten(0, 1)
        return torch.cat([F.linear(chunk, self.weight).sin() for chunk in rows.split(3000)]).cos()


def chunked():
    model = Chunked(1024, 4096)
    return model, lambda: model(torch.empty(BATCH, 256, 1024).to(DEVICE)).mean()


class OneByOne(nn.Linear):
    def forward(self, batch):
        return torch.stack([F.linear(sample, self.weight) for sample in batch * 2])


def one_by_one():
    model = OneByOne(64, 64)
    return model, lambda: model(torch.randn(BATCH, 64).to(DEVICE)).mean()


def integers(limit, *shape):
    return torch.randint(limit, shape).to(DEVICE)


model, compute_loss = globals()[NAME]()
optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.1, momentum=0.9)
for _ in range(1000):
    for _ in range(ACCUMULATION):
        compute_loss().backward()
    optimizer.step()
    optimizer.zero_grad()
