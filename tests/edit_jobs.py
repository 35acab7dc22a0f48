"""One training script for many models, which makes each edit for real when it is named after the model."""

import contextlib
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def convolution(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation(inplace=True))


class Residual(nn.Sequential):
    def forward(self, images):
        return images + super().forward(images)


class Excite(nn.Sequential):
    def forward(self, images):
        return images * super().forward(images.mean((2, 3), keepdim=True)).sigmoid()


def convnet():
    return nn.Sequential(
        convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), Residual(convolution(64, 64), convolution(64, 64)),
        convolution(64, 128, stride=2), Residual(convolution(128, 128), convolution(128, 128)),
        nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(2048, 4096), nn.Dropout(), nn.Linear(4096, 1000),
    )  # fmt: skip


def depthwise():
    def block():
        wide = convolution(32, 192, 1, activation=nn.SiLU), convolution(192, 192, groups=192, activation=nn.SiLU)
        return Residual(*wide, Excite(nn.Conv2d(192, 192, 1)), nn.Conv2d(192, 32, 1), nn.GroupNorm(4, 32))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1000)
    return nn.Sequential(convolution(3, 32, stride=4), block(), block(), *head)


class Attention(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.fused, self.inward, self.outward = fused, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("hidden", torch.ones(512, 512, dtype=torch.bool).triu(1))

    def forward(self, x):
        q, k, v = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.inward(x).chunk(3, 2))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = (q @ k.mT / 8).masked_fill(self.hidden, float("-inf"))
            mixed = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        return self.outward(mixed.transpose(1, 2).flatten(2))


def gpt(fused=True, width=768):
    def block():
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        return nn.Sequential(
            Residual(nn.LayerNorm(width), Attention(width, fused)), Residual(nn.LayerNorm(width), *mlp)
        )

    model = nn.Sequential(nn.Embedding(8192, width), block(), block(), nn.LayerNorm(width), nn.Linear(width, 8192))
    model[-1].weight = model[0].weight
    return model


class GroupedAttention(nn.Module):
    """In float32 it has no fused kernel, as before torch 2.14."""

    def __init__(self, width=1024):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(width, size) for size in (width, width // 4, width // 4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(2, (-1, 64)).transpose(1, 2) for part in self.parts)
        with sdpa_kernel(SDPBackend.MATH) if q.dtype == torch.float32 else contextlib.nullcontext():
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


def assorted():
    encoder = nn.TransformerEncoderLayer(1024, 16, batch_first=True)
    grouped = Residual(GroupedAttention()), Checkpointed(Residual(GroupedAttention()), nn.Linear(1024, 1024))
    return nn.Sequential(nn.Embedding(100, 1024), *grouped, encoder, nn.Linear(1024, 100))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8192, 512), nn.Linear(1024, 8192)
        self.layers = nn.LSTM(512, 1024, 2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))[0])


def hugging_face(name, task, **settings):
    import transformers

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 2, "intermediate_size": 2816}
    config = transformers.AutoConfig.for_model(name, **sizes, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def llama():
    return hugging_face("llama", "CausalLM", num_key_value_heads=4, use_cache=False)


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(lora_dropout=0.05, target_modules="all-linear"))


IMAGES, TOKENS = (64, 3, 224, 224), (16, 512)
MODELS = {
    "convnet": (convnet, IMAGES),
    "depthwise": (depthwise, IMAGES),
    "gpt": (gpt, TOKENS),
    "manual-gpt": (lambda: gpt(fused=False), TOKENS),
    "lstm": (Lstm, TOKENS),
    "bert": (lambda: hugging_face("bert", "MaskedLM"), TOKENS),
    "llama": (llama, TOKENS),
    "lora": (lora, TOKENS),
    "assorted": (assorted, TOKENS),
}


def loss_of(model, batch, labels):
    if hasattr(model, "config"):
        return model(input_ids=batch, labels=batch).loss
    return F.cross_entropy(model(batch).flatten(0, -2), labels.to("cuda").flatten())


def train(model, shape, edits, loss_of=loss_of):
    layout = torch.channels_last if "channels_last" in edits else torch.preserve_format
    half = next((getattr(torch, name) for name in ("bfloat16", "float16") if name in edits), None)
    model = model.to("cuda", memory_format=layout).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in edits or None)
    scaler = torch.amp.GradScaler(enabled=half == torch.float16)
    batch = torch.zeros(shape, dtype=torch.long if shape == TOKENS else None)
    labels = torch.zeros(shape if shape == TOKENS else shape[0], dtype=torch.long)
    for _ in range(1000):
        inputs = batch.to("cuda")
        with torch.autocast("cuda", half, enabled=half is not None):
            loss = loss_of(model, inputs, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


if __name__ == "__main__":
    build, shape = MODELS[sys.argv[1]]
    train(build(), shape, sys.argv[2:])
