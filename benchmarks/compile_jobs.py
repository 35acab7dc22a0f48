"""Small models for holding the compiler's model against Inductor. As a script: ``NAME [train|amp|infer]``."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

TOKENS, IMAGES, VOCABULARY, WIDTH = (16, 128), (16, 3, 96, 96), 1000, 192


class Block(nn.Module):
    def __init__(self, attend, dropout):
        super().__init__()
        self.attend, self.drop = attend, nn.Dropout(dropout)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.outward = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        normed = self.first(x)
        heads = [each(normed).unflatten(2, (-1, 32)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        x = x + self.drop(self.outward(self.attend(*heads).transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.second(x)))


class Gpt(nn.Module):
    def __init__(self, attend, dropout=0.0):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.Sequential(Block(attend, dropout), Block(attend, dropout))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.norm(self.blocks(self.embed(tokens)))).flatten(0, 1), tokens.flatten())


def masked_attention(query, key, value):
    hidden = query.new_ones(TOKENS[1], TOKENS[1]).tril() == 0
    return (query @ key.mT * 0.125).masked_fill(hidden, float("-inf")).softmax(-1) @ value


def matching_attention(query, key, value):
    return (query @ key.transpose(-2, -1) / 8.0).softmax(-1) @ value


class Language(nn.Module):
    def __init__(self, name, task, **settings):
        import transformers

        super().__init__()
        sizes = {"hidden_size": WIDTH, "num_attention_heads": 6, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
        config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False, **settings)
        self.model = getattr(transformers, f"AutoModelFor{task}").from_config(config)

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss


def vision(name):
    from torchvision import models

    if name == "resnet":
        model = models.ResNet(models.resnet.Bottleneck, [3, 1, 1, 1])
        model.layer3 = model.layer4 = model.fc = nn.Identity()
        return model
    if name == "mobilenet":
        return nn.Sequential(models.mobilenet_v3_small().features[:7], nn.AdaptiveAvgPool2d(1))
    if name == "densenet":
        return models.DenseNet(16, (3, 2), 32)
    return models.VisionTransformer(96, 8, 2, 3, WIDTH, 4 * WIDTH)


MODELS = {
    "gpt": (lambda: Gpt(F.scaled_dot_product_attention), TOKENS),
    "gpt-masked": (lambda: Gpt(masked_attention, 0.1), TOKENS),
    "gpt-matched": (lambda: Gpt(matching_attention), TOKENS),
    "gpt2": (lambda: Language("gpt2", "CausalLM", attn_pdrop=0.0), TOKENS),
    "bert": (lambda: Language("bert", "MaskedLM", intermediate_size=768), TOKENS),
    "llama": (lambda: Language("llama", "CausalLM", intermediate_size=512, num_key_value_heads=2), TOKENS),
    **{name: (lambda name=name: vision(name), IMAGES) for name in ("resnet", "mobilenet", "densenet", "vit")},
}


def build(name, mode):
    return MODELS[name][0]().train(mode != "infer")


def forward(model, name, mode):
    shape = MODELS[name][1]
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "amp"), torch.set_grad_enabled(mode != "infer"):
        return model(torch.zeros(shape, dtype=torch.long if shape == TOKENS else None)).sum()


def step(model, name, mode):
    loss = forward(model, name, mode)
    if mode != "infer":
        loss.backward()
        model.zero_grad()


if __name__ == "__main__":
    compiled = torch.compile(build(*sys.argv[1:]))
    for _ in range(10):
        step(compiled, *sys.argv[1:])
