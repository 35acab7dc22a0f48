"""One training script for many models with repeated blocks. Words after the model's name make edits for real."""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.register_buffer("hidden", torch.ones(512, 512, dtype=torch.bool).triu(1))

    def forward(self, x):
        q, k, v = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in self.inward(self.first(x)).chunk(3, 2))
        weights = (q @ k.mT / 8).masked_fill(self.hidden, float("-inf")).softmax(-1)
        x = x + self.outward((F.dropout(weights, 0.1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Gpt(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.embed, self.head = nn.Embedding(2048, width), nn.Linear(width, 2048)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def hugging_face(name, task, **settings):
    import transformers

    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4, "vocab_size": 2048}
    config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def llama():
    return hugging_face("llama", "CausalLM", num_key_value_heads=2, intermediate_size=1408)


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(lora_dropout=0.05, target_modules=["q_proj", "v_proj"]))


def vision(name):
    import torchvision

    if name == "vit":
        return torchvision.models.VisionTransformer(224, 16, 4, 6, 384, 1536)
    return torchvision.models.get_model(name)


IMAGES, TOKENS = (64, 3, 224, 224), (16, 512)
MODELS = {
    "gpt": (Gpt, TOKENS, "Block"),
    "gpt2": (lambda: hugging_face("gpt2", "CausalLM"), TOKENS, None),
    "bert": (lambda: hugging_face("bert", "MaskedLM"), TOKENS, None),
    "llama": (llama, TOKENS, None),
    "lora": (lora, TOKENS, None),
    "resnet": (lambda: vision("resnet18"), IMAGES, "BasicBlock"),
    "vit": (lambda: vision("vit"), IMAGES, "EncoderBlock"),
}


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def recompute(model, block_class):
    if block_class is None:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == block_class:
                setattr(parent, name, Checkpointed(child))


def loss_of(model, batch, labels):
    if hasattr(model, "config"):
        return model(input_ids=batch, labels=batch).loss
    return F.cross_entropy(model(batch).flatten(0, -2), labels.flatten())


def train(name, edits):
    build, shape, block_class = MODELS[name]
    model, parts = build().cuda().train(), 2 if "halves" in edits else 1
    if "recompute" in edits:
        recompute(model, block_class)
    optimizer = torch.optim.AdamW(model.parameters())
    model = torch.compile(model, disable="compile" not in edits)
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16, enabled="bfloat16" in edits)
    batch = torch.zeros(shape, dtype=torch.long if shape == TOKENS else None)
    labels = torch.zeros(shape if shape == TOKENS else shape[0], dtype=torch.long)
    for _ in range(1000):
        for inputs, targets in zip(batch.cuda().chunk(parts), labels.cuda().chunk(parts), strict=True):
            with autocast():
                loss = loss_of(model, inputs, targets)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2:])
