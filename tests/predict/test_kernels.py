"""The rules, on calls that torch itself makes, against torch's own count of operations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from workloads import operand

from dryfit.instrument.calls import describe
from dryfit.predict.kernels.kernel import PRODUCTS, Family
from dryfit.predict.kernels.rules import RULES
from dryfit.predict.table import tabulate
from dryfit.records.graph import Call

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append(describe(operator, args, kwargs or {}, result))
        return result


def table_of(work):
    with Recorder() as recorder:
        work()
    return tabulate(recorder.calls)


def product_flops(work):
    table = table_of(work)
    assert not table.unmodelled
    return (table.flops * table.launches)[table.among(*PRODUCTS, Family.DEPTHWISE)].sum()


def torch_flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_rules_name_real_operators():
    names = [name.removeprefix("aten.") for name in RULES if name.startswith("aten.")]
    unknown = {name for name in names if not hasattr(aten, name) and not hasattr(aten, f"{name}_")}
    assert unknown <= {"_scaled_mm_v2"}  # Newer than the oldest torch that is supported.


@given(
    channels=st.integers(1, 4),
    filters=st.integers(1, 4),
    groups=st.integers(1, 3),
    window=st.integers(1, 3),
    stride=st.integers(1, 2),
    axes=st.integers(1, 3),
    transposed=st.booleans(),
)
def test_each_gradient_of_a_convolution_costs_what_its_forward_pass_does(
    channels, filters, groups, window, stride, axes, transposed
):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = kind(channels * groups, filters * groups, window, stride, groups=groups, device="meta")
    image = meta(2, channels * groups, *[6] * axes)
    forward = torch_flops(lambda: layer(image))
    assert product_flops(lambda: layer(image)) == pytest.approx(forward)
    assert product_flops(lambda: layer(image).sum().backward()) == pytest.approx(2 * forward)
    image.requires_grad_()
    assert product_flops(lambda: layer(image).sum().backward()) == pytest.approx(3 * forward)


@given(st.tuples(*[st.integers(2, 40)] * 4))
def test_products_count_what_torch_counts(sizes):
    batch, rows, columns, depth = sizes

    def work():
        functional.linear(meta(batch, rows, depth), meta(columns, depth), meta(columns))
        torch.baddbmm(meta(batch, rows, columns), meta(batch, rows, depth), meta(batch, depth, columns))
        meta(batch, rows, depth) @ meta(batch, depth, columns)

    assert product_flops(work) == torch_flops(work)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ((512, 64), (8, 64, 32), (512, 32)),
        ((64, 512), (512, 32), (8, 64, 32)),
        ((8, 64, 32), (32, 512), (64, 512)),
    ],
)
def test_each_token_of_a_grouped_product_meets_one_expert(left, right, result):
    inputs = operand("self", left), operand("mat2", right), operand("offs", (8,), "int64")
    table = tabulate([Call("aten._grouped_mm", inputs, (operand("", result),))])
    assert table.flops.sum() == 2 * 512 * 64 * 32


def flash(*, causal):
    query = meta(2, 8, 4096, 64, dtype=torch.bfloat16).requires_grad_()
    aten._scaled_dot_product_flash_attention(query, query, query, 0.0, causal)[0].sum().backward()


def test_attention_counts_what_torch_counts_and_a_causal_mask_halves_it():
    full = torch_flops(lambda: flash(causal=False))
    assert product_flops(lambda: flash(causal=False)) == full
    assert product_flops(lambda: flash(causal=True)) == pytest.approx(full / 2, rel=0.02)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN's fused LSTM")
def test_a_fused_lstm_costs_what_the_unrolled_one_does():
    def work(device):
        layer = nn.LSTM(24, 32, num_layers=2, bidirectional=True, batch_first=True, device=device)
        return lambda: layer(torch.zeros(4, 10, 24, device=device))

    assert product_flops(work("cpu")) == torch_flops(work("meta"))


def test_cudnn_runs_every_layer_and_direction_in_one_call():
    settings = {"mode": 3, "hidden_size": 32, "num_layers": 2, "batch_first": True, "bidirectional": True}
    table = tabulate([Call("aten._cudnn_rnn", (operand("input", (4, 10, 24)),), (), settings)])
    layer = nn.GRU(24, 32, num_layers=2, bidirectional=True, batch_first=True, device="meta")
    flops = (table.flops * table.launches)[table.among(Family.RECURRENT)].sum()
    assert flops == torch_flops(lambda: layer(meta(4, 10, 24)))


def test_lookups_touch_only_the_rows_that_they_pick():
    table, rows, picked = meta(1_000_000, 64), meta(10, dtype=torch.int64), meta(10, 64)
    for work in (
        lambda: functional.embedding(rows, table),
        lambda: table[rows],
        lambda: table.index_add_(0, rows, picked),
        lambda: functional.nll_loss(table.view(10, -1), rows),
    ):
        assert 0 < table_of(work).moved_bytes.sum() <= 3 * picked.nbytes


def test_traffic_counts_broadcasts_once_and_overwritten_targets_as_writes():
    matrix, row = meta(100, 100), meta(100)
    assert table_of(lambda: matrix.add_(row.expand(100, 100))).moved_bytes.sum() == 2 * matrix.nbytes + row.nbytes
    assert table_of(lambda: matrix.copy_(row)).moved_bytes.sum() == matrix.nbytes + row.nbytes
    assert table_of(matrix.zero_).moved_bytes.sum() == matrix.nbytes


def test_fused_adam_reads_four_lists_and_writes_three_in_few_launches():
    weights = [torch.zeros(1000, requires_grad=True) for _ in range(100)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    table = table_of(optimizer.step)
    assert table.moved_bytes @ table.launches == pytest.approx(7 * 100 * 4000, rel=0.01)
    assert table.launches.sum() < 10


def test_an_odd_vocabulary_is_unaligned_but_an_odd_batch_is_not():
    def aligned(rows, columns):
        return table_of(lambda: meta(64, rows).T @ meta(64, columns)).alignment_bytes.min() == 16

    assert not aligned(64, 50_257)
    assert aligned(64, 50_304)
    assert table_of(lambda: meta(197, 64).T @ meta(197, 64)).alignment_bytes.min() == 16


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (
            [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(True), nn.MaxPool2d(2), nn.Hardswish()],
            (2, 3, 8, 8),
        ),
        ([nn.GroupNorm(1, 3), nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(2)], (2, 3, 8, 8)),
        ([nn.ReflectionPad2d(1), nn.PixelShuffle(2), nn.PReLU(), nn.AdaptiveAvgPool2d(3)], (2, 4, 8, 8)),
        ([nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), nn.RMSNorm(16), nn.GLU()], (5, 2, 16)),
    ],
)
@pytest.mark.parametrize("foreach", [False, True])
def test_common_layers_and_optimizers_are_all_modelled(layers, shape, foreach):
    model = nn.Sequential(*layers)

    def work():
        logits = model(torch.randn(shape)).flatten(1)
        functional.cross_entropy(logits, logits.topk(1).indices[:, 0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        torch.optim.AdamW(model.parameters(), foreach=foreach).step()

    assert [name for name in table_of(work).unmodelled if name.startswith("aten.")] == []


def test_transforms_and_factorisations_grow_faster_than_their_bytes():
    for work in (torch.fft.rfft, torch.linalg.svdvals, torch.sort):
        small, large = (table_of(lambda n=n, work=work: work(meta(n, n))) for n in (64, 1024))
        assert not large.unmodelled
        assert large.flops @ large.launches > 1.3 * 16**2 * (small.flops @ small.launches)


def test_a_call_that_its_rule_cannot_read_is_listed_and_counted_by_its_bytes():
    table = tabulate([Call("aten.convolution", (operand("image", (10,)),), (operand("", (5,)),))])
    assert table.unmodelled == ("aten.convolution",)
    assert table.moved_bytes.sum() == 60
