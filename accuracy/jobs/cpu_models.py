"""The models of the CPU jobs: those of torchvision, timm and Transformers, and small ones as users write them."""

from argparse import Namespace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Task(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor


def build(size: Namespace) -> Task:
    library, _, name = size.model.rpartition(".")
    if library in ("encoder", "decoder"):
        return _pretrained_kind(library, name, size)
    if library == "torchvision":
        import torchvision

        return Task(torchvision.models.get_model(name), _images(size), _labels(size))
    if library == "timm":
        import timm

        return Task(timm.create_model(name), _images(size), _labels(size))
    return _OWN[name](size)


def _images(size: Namespace) -> Tensor:
    return torch.randn(size.batch, 3, size.length, size.length)


def _labels(size: Namespace, *shape: int) -> Tensor:
    return torch.randint(size.classes, (size.batch, *shape))


def _language_task(model: nn.Module, size: Namespace) -> Task:
    return Task(model, _labels(size, size.length), _labels(size, size.length))


def _pretrained_kind(role: str, name: str, size: Namespace) -> Task:
    import transformers

    shape = {"hidden_size": size.width, "num_hidden_layers": size.depth, "intermediate_size": 4 * size.width}
    heads = size.width // 64
    config = transformers.AutoConfig.for_model(name, vocab_size=size.classes, num_attention_heads=heads, **shape)
    if role == "decoder":
        config.use_cache = False
        return _language_task(transformers.AutoModelForCausalLM.from_config(config), size)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return Task(model, _labels(size, size.length), torch.randint(2, (size.batch,)))


def _mlp(size: Namespace) -> Task:
    hidden = (nn.Sequential(nn.Linear(size.width, size.width), nn.ReLU()) for _ in range(size.depth))
    model = nn.Sequential(*hidden, nn.Linear(size.width, size.classes))
    return Task(model, torch.randn(size.batch, size.width), _labels(size))


def _autoencoder(size: Namespace) -> Task:
    widths = [size.length, *(size.width >> level for level in range(size.depth))]
    hidden = (nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in pairwise([*widths, *widths[-2:0:-1]]))
    rows = torch.rand(size.batch, size.length)
    return Task(nn.Sequential(*hidden, nn.Linear(size.width, size.length), nn.Sigmoid()), rows, rows)


def _lenet(size: Namespace) -> Task:
    features = 2 * size.width * (size.length // 2 - 2) ** 2
    model = nn.Sequential(
        *(nn.Conv2d(3, size.width, 3), nn.ReLU(), nn.Conv2d(size.width, 2 * size.width, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), nn.Linear(features, 128), nn.Linear(128, size.classes)),
    )
    return Task(model, _images(size), _labels(size))


def _generator(size: Namespace) -> Task:
    width, side = size.width, size.length // 16
    model = nn.Sequential(
        *(nn.ConvTranspose2d(8 * width, 4 * width, 4, 2, 1), nn.BatchNorm2d(4 * width), nn.LeakyReLU()),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(4 * width, 2 * width, 3, 1, 1), nn.GroupNorm(8, 2 * width), nn.SiLU()),
        *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.InstanceNorm2d(width), nn.ELU()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(1), nn.Conv2d(width, 3, 3), nn.Tanh()),
    )
    return Task(model, torch.randn(size.batch, 8 * width, side, side), _images(size))


def _signal(size: Namespace) -> Task:
    stages = (
        nn.Sequential(nn.Conv1d(size.width, size.width, 5, padding=2), nn.BatchNorm1d(size.width), nn.MaxPool1d(2))
        for _ in range(size.depth)
    )
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(size.width, size.classes))
    return Task(model, torch.randn(size.batch, size.width, size.length), _labels(size))


def _transformer(size: Namespace) -> Task:
    layer = nn.TransformerEncoderLayer(size.width, size.width // 32, 4 * size.width, batch_first=True)
    layers = nn.TransformerEncoder(layer, size.depth)
    model = nn.Sequential(nn.Embedding(size.classes, size.width), layers, nn.Linear(size.width, size.classes))
    return _language_task(model, size)


class _Recurrent(nn.Module):
    def __init__(self, size: Namespace, kind: type[nn.LSTM | nn.GRU], outputs: int, directions: int = 1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.classes, size.width)
        self.layers = kind(size.width, size.width, size.depth, batch_first=True, bidirectional=directions == 2)
        self.head = nn.Linear(directions * size.width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.tokens(tokens))[0])
        return logits


def _tagger(size: Namespace) -> Task:
    tags = 20
    model = _Recurrent(size, nn.LSTM, tags, directions=2)
    return Task(model, _labels(size, size.length), torch.randint(tags, (size.batch, size.length)))


def _words(size: Namespace) -> Task:
    model = nn.Sequential(nn.EmbeddingBag(size.classes, size.width), nn.Linear(size.width, 4))
    return Task(model, _labels(size, size.length), torch.randint(4, (size.batch,)))


class _Recommender(nn.Module):
    """A table for each feature, the products of all pairs of features, and an MLP on those."""

    def __init__(self, size: Namespace) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(size.classes, size.width, mode="sum") for _ in range(size.depth))
        self.top = nn.Sequential(nn.Linear(size.depth**2, 256), nn.ReLU(), nn.Linear(256, 2))

    def forward(self, features: Tensor) -> Tensor:
        rows = torch.stack([table(ids) for table, ids in zip(self.tables, features.unbind(1), strict=True)], 1)
        logits: Tensor = self.top((rows @ rows.mT).flatten(1))
        return logits


def _recommender(size: Namespace) -> Task:
    return Task(_Recommender(size), _labels(size, size.depth, size.length), torch.randint(2, (size.batch,)))


def _double_convolution(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU(inplace=True)),
        *(nn.Conv2d(filters, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU(inplace=True)),
    )


class _UNetLevel(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        inner = _UNetLevel(2 * width, depth - 1) if depth > 1 else nn.Identity()
        down = (nn.MaxPool2d(2), _double_convolution(width, 2 * width))
        self.below = nn.Sequential(*down, inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
        self.merge = _double_convolution(2 * width, width)

    def forward(self, images: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([images, self.below(images)], 1))
        return merged


def _unet(size: Namespace) -> Task:
    levels = _UNetLevel(size.width, size.depth)
    model = nn.Sequential(_double_convolution(3, size.width), levels, nn.Conv2d(size.width, size.classes, 1))
    return Task(model, _images(size), _labels(size, size.length, size.length))


class _Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = inputs + super().forward(inputs)  # type: ignore[no-untyped-call]
        return total


def _denoising_level(width: int, depth: int) -> nn.Module:
    """A U-Net as diffusion models have it, whose skips are added."""
    before, after = (
        _Residual(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
    )
    if not depth:
        return nn.Sequential(before, after)
    down, up = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.Conv2d(2 * width, width, 3, padding=1)
    below = _Residual(down, _denoising_level(2 * width, depth - 1), nn.Upsample(scale_factor=2), up)
    return nn.Sequential(before, below, after)


def _denoiser(size: Namespace) -> Task:
    into, out = nn.Conv2d(3, size.width, 3, padding=1), nn.Conv2d(size.width, 3, 3, padding=1)
    return Task(nn.Sequential(into, _denoising_level(size.width, size.depth), out), _images(size), _images(size))


class _Transcriber(nn.Module):
    BANDS = 80

    def __init__(self, size: Namespace) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(self.BANDS, size.width, 5, padding=2), nn.ReLU())
        self.layers = nn.LSTM(size.width, size.width, size.depth, batch_first=True, dropout=0.1, bidirectional=True)
        self.head = nn.Linear(2 * size.width, size.classes)

    def forward(self, spectra: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.front(spectra).mT)[0])
        return logits


def _transcriber(size: Namespace) -> Task:
    spectra = torch.randn(size.batch, _Transcriber.BANDS, size.length)
    return Task(_Transcriber(size), spectra, _labels(size, size.length))


def _tabular(size: Namespace) -> Task:
    width = size.width
    blocks = (
        _Residual(nn.BatchNorm1d(width), nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)) for _ in range(size.depth)
    )
    model = nn.Sequential(nn.Linear(size.length, width), *blocks, nn.Linear(width, size.classes))
    return Task(model, torch.randn(size.batch, size.length), _labels(size))


def _ranker(size: Namespace) -> Task:
    top = nn.Linear(size.length * size.width, 128), nn.ReLU(), nn.Linear(128, 2)
    model = nn.Sequential(nn.Embedding(size.classes, size.width), nn.Flatten(), *top)
    return Task(model, _labels(size, size.length), torch.randint(2, (size.batch,)))


class _Assorted(nn.Module):
    """Operators that the other fitted jobs leave out, each forward and backward."""

    def __init__(self, size: Namespace) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.rand(size.batch, size.width))

    def forward(self, ids: Tensor) -> Tensor:
        rows, square = self.rows, self.rows[:128, :128]
        results = (
            *(rows.exp(), rows.log1p(), rows.sin(), rows.erf(), rows.rsqrt(), rows**1.5, rows.abs(), rows.clamp(0.5)),
            *(functional.softplus(rows), functional.mish(rows), functional.glu(rows), functional.normalize(rows)),
            *(rows.where(rows > 0.5, 0), rows.masked_fill(rows > 0.5, 0), rows.tril(), rows.flip(1), rows.roll(1, 1)),
            *(rows.cumsum(1), rows.amax(1), rows.max(1).values, rows.var(1), rows.mean(0), rows.logsumexp(1)),
            *(rows.gather(1, ids), rows[ids[:, 0] % len(rows)], rows.scatter_add(1, ids, rows), rows.t().contiguous()),
            *(rows[:64].sort().values, rows.topk(4).values, torch.fft.rfft(rows).real, torch.linalg.inv(square)),
            *(rows * torch.randn_like(rows), rows * torch.rand_like(rows), functional.rms_norm(rows, rows.shape[1:])),
            *(square.half() @ square.half(), rows[:256].double() @ rows[:256].double().t()),
        )
        return torch.stack([result.float().sum() for result in results])


def _assorted(size: Namespace) -> Task:
    model, ids = _Assorted(size), torch.randint(size.width, (size.batch, size.width))
    return Task(model, ids, torch.zeros(36))


_OWN = {
    "assorted": _assorted,
    "autoencoder": _autoencoder,
    "denoiser": _denoiser,
    "generator": _generator,
    "gru": lambda size: _language_task(_Recurrent(size, nn.GRU, size.classes), size),
    "lenet": _lenet,
    "lstm": lambda size: _language_task(_Recurrent(size, nn.LSTM, size.classes), size),
    "mlp": _mlp,
    "ranker": _ranker,
    "recommender": _recommender,
    "signal": _signal,
    "tabular": _tabular,
    "tagger": _tagger,
    "transcriber": _transcriber,
    "transformer": _transformer,
    "unet": _unet,
    "words": _words,
}
