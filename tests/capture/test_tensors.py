"""Stand-in tensors behave as a script expects GPU tensors to. The scripts' own assertions are the checks."""

import pytest
from dry_runs import MIB, write_script

import dryfit
from dryfit.errors import ScriptError

RUN = "\nnn.Linear(2, 2).cuda()(torch.ones(2, device='cuda')).sum().backward()\n"


def test_placement(dry):
    seen = dry(
        """
        gpu = torch.device("cuda", 0)
        x = torch.ones(3)
        moved = [
            x.cuda(), x.to(0), x.to("cuda:0", torch.half, True), x.to(device=gpu), x.type(torch.cuda.FloatTensor),
            x.type("torch.cuda.HalfTensor"), x.type_as(x.cuda()), x.pin_memory().to(x.cuda()), x.cuda().new(2),
            x.cuda().new([1, 2]), x.cuda().new_tensor([1]), x.new_zeros(2, device=gpu), torch.cuda.LongTensor([1]),
            torch.tensor([1.0], device=torch.device(0)), torch.as_tensor(x, device="cuda"), torch.tensor(x.cuda()),
            torch.zeros_like(x, device=gpu), torch.normal(0.0, 1.0, (2,), device=gpu), F.one_hot(x.long().cuda(), 4),
            torch.randn(2, device=gpu, generator=torch.Generator("cuda").manual_seed(1)), x.cuda()[[0, 1]],
        ]
        for index, tensor in enumerate(moved):
            assert tensor.device == gpu and tensor.is_cuda and not tensor.is_meta, index
        on_gpu = moved[0]
        assert on_gpu.to(gpu) is on_gpu and on_gpu.type() == "torch.cuda.FloatTensor"
        assert on_gpu.cpu().device.type == "cpu" and isinstance(gpu, torch.device)
        with torch.device("meta"):
            skeleton = nn.Linear(1 << 14, 1 << 14)
        assert skeleton.weight.is_meta and (skeleton.weight * 2).is_meta and on_gpu.to("meta").is_meta
        with torch.device("cuda"):
            assert nn.Linear(2, 2).weight.is_cuda and torch.tensor([1]).is_cuda

        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        model[1].weight = weight = model[0].weight
        assert weight.device.type == "cpu"
        nn.DataParallel(model.cuda().half())(torch.ones(2, 2).half())
        assert model[1].weight is model[0].weight is weight and weight.is_cuda and weight.dtype == torch.half
        """
    )
    assert seen.peak_bytes < MIB
    assert seen.capture.placement == "cuda-only"


def test_known_values_are_real(dry):
    seen = dry(
        """
        tokens = torch.tensor([[5, 6, 0], [7, 0, 0]]).cuda()
        mask = tokens != 0
        assert mask.sum(1).tolist() == [2, 1] and not mask.all() and tokens[mask].tolist() == [5, 6, 7]
        tokens[:, -1] = 9
        assert tokens.unique().numel() == 5 and tokens.cpu().numpy()[1, 2] == 9 and f"{tokens.max():02d}" == "09"
        features = torch.tensor([[1.0, 2.0], [0.0, 0.0]]).cuda()
        assert (features.abs().sum(-1) > 0).nonzero().tolist() == [[0]]
        assert torch.tensor([features[0, 1], features[0, 0]]).tolist() == [2.0, 1.0]
        """,
        RUN,
    )
    assert seen.capture.guesses == ()


def test_unknown_values_are_guessed_and_listed(dry):
    seen = dry("""
        loss = nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).sum()
        print(loss.item())
        if torch.isnan(loss * torch.ones(1000, device="cuda")).sum() > 0: raise ValueError
        assert loss < 0.5 and torch.allclose(loss, 0 * loss)
    """)
    assert [guess.split()[0] for guess in seen.capture.guesses] == ["train.py:7", "train.py:8", "train.py:9"]
    assert all(call.syncs for call in seen.calls("dryfit.to_host"))


def test_checkpoints_copies_and_threads(dry, tmp_path):
    seen = dry(
        """
        import copy, threading
        model = nn.Linear(1 << 15, 1 << 15).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        average = copy.deepcopy(model)
        worker = threading.Thread(target=lambda: model(torch.ones(1 << 15).cuda()).sum().backward())
        worker.start(), worker.join(), optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "whole": 3}, "last.pt")
        saved = torch.load("last.pt", map_location="cpu")
        assert saved["model"]["weight"].device.type == "cpu" and saved["whole"] == 3
        average.load_state_dict(saved["model"])
        torch.save(torch.arange(3), "data.pt")
        loaded = torch.load("data.pt", map_location="cuda")
        assert loaded.is_cuda and loaded.tolist() == [0, 1, 2]
        """
    )
    assert seen.peak_bytes == pytest.approx(6 * 4096 * MIB, rel=0.01)
    assert seen.capture.process_bytes < 1500 * MIB
    assert not (tmp_path / "last.pt").exists()


def test_a_script_that_never_mentions_a_gpu_gets_the_same_graph(dry):
    source = """
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 4))
        model{0}
        optimizer = torch.optim.Adam(model.parameters())
        images, labels = torch.randn(6400, 8, 8), torch.randint(4, (6400,))
        for at in range(0, 6400, 64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[at : at + 64]{0}), labels[at : at + 64]{0}).backward()
            optimizer.step()
    """
    plain, moved = dry(source.format("")), dry(source.format(".cuda()"))
    assert plain.capture.placement == "cpu-only"
    for name in ("addmm", "mm", "native_dropout", "_foreach_addcdiv_"):
        assert plain.counts()[name] == moved.counts()[name] > 0
    assert plain.peak_bytes == pytest.approx(moved.peak_bytes, rel=0.03)


def test_tensors_without_modules(dry):
    seen = dry("""
        x, weight, bias = torch.randn(100, 3), torch.randn(3, 1, requires_grad=True), torch.tensor(0.0).requires_grad_()
        for step in range(2000):
            (x @ weight + bias).pow(2).mean().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
                weight.grad = None
    """)
    assert seen.length.steps == seen.counts()["pow"] / 2 == 2000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nn.Linear(2, 2).cuda()(torch.ones(3, 5).cuda())", r'(?s)train.py", line 5.*RuntimeError'),
        ("print(torch.ones(3).sum())", "never runs a PyTorch model"),
        (RUN + "raise ValueError('mine')", "ValueError: mine"),
        (
            "m = nn.Linear(2, 2)\nfor _ in range(99): m(torch.ones(2)).sum().backward()\nundefined",
            "NameError",
        ),
        (
            "m = nn.Linear(2, 2)\nfor _ in range(99): m(torch.ones(2)).sum().backward()\nm(torch.ones(3))",
            "Runtime",
        ),
    ],
)
def test_failures_are_the_scripts_own(dry, source, message):
    with pytest.raises(ScriptError, match=message) as failure:
        dry(source)
    assert "dryfit/" not in str(failure.value)


IDIOMS = {
    "lazy modules": "nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).cuda()(x).sum().backward()",
    "tensor subclasses": "class Image(torch.Tensor): pass\ny = torch.ones(3, 8).as_subclass(Image).cuda()\n"
    "assert y.is_cuda and type(y) is Image\nmodel(y).sum().backward()",
    "default device": "torch.set_default_device('cuda')\n"
    "nn.Linear(8, 2)(torch.ones(8)).mul(torch.tensor(2.0)).sum().backward()\n"
    "assert torch.zeros(1).is_cuda and not torch.zeros(1, device='cpu').is_cuda",
    "distributions": "d = torch.distributions.Categorical(model(x).softmax(-1))\n"
    "(d.log_prob(d.sample()).sum() + torch.distributions.Normal(model(x), 1).rsample().sum()).backward()",
    "gradient penalty": "x.requires_grad_()\n"
    "torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0].norm().backward()",
    "per-sample gradients": "torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)",
    "sparse embeddings": "table = nn.Embedding(99, 4, sparse=True).cuda()\n"
    "table(torch.arange(5).cuda()).sum().backward()\ntorch.optim.SparseAdam(table.parameters()).step()",
    "sparse adjacency": "torch.sparse.mm(torch.eye(3).to_sparse().cuda(), model(x)).sum().backward()",
    "bags": "nn.EmbeddingBag(99, 4).cuda()(torch.arange(6).cuda(), torch.tensor([0, 2]).cuda()).sum().backward()",
    "ctc": "scores = model(x)[:, None].log_softmax(-1)\n"
    "F.ctc_loss(scores, torch.ones(1, 2).long().cuda(), torch.tensor([3]), torch.tensor([2])).backward()",
    "transformer in evaluation": "layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)\n"
    "with torch.no_grad():\n nn.TransformerEncoder(layer, 2).cuda().eval()("
    "x[None], src_key_padding_mask=torch.tensor([[False, False, True]]).cuda())",
    "reparametrised": "nn.utils.parametrizations.spectral_norm(nn.utils.weight_norm(nn.Sequential(model)[0], 'bias'))\n"
    "nn.init.orthogonal_(nn.Linear(8, 8).weight), nn.init.trunc_normal_(nn.Linear(8, 8).weight)\n"
    "model(x).sum().backward()",
    "l-bfgs": "def closure():\n loss = model(x).sum(); loss.backward(); return loss\n"
    "torch.optim.LBFGS(model.parameters()).step(closure)",
    "streams and events": "start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))\n"
    "with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):\n start.record(); model(x); end.record()\n"
    "torch.cuda.synchronize(); print(start.elapsed_time(end), torch.cuda.max_memory_allocated())",
    "pretrained vectors": "table = nn.Embedding(9, 4); table.weight.data = torch.ones(9, 4)\n"
    "nn.Sequential(table, nn.LazyLinear(2))(torch.arange(3)).sum().backward()",
    "submodules that Dynamo imports": "torch.optim.SGD(model.parameters())\n"
    "torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)\ntorch._dynamo.config.suppress_errors = True",
    "scripted": "torch.jit.script(model)(x).sum().backward()",
    "averaged": "average = torch.optim.swa_utils.AveragedModel(model)\n"
    "for _ in range(3): average.update_parameters(model)\naverage(x)",
    "results kept on the host": "scores = torch.zeros(3, 4)\nscores[:] = model(x).detach()\n"
    "import numpy; numpy.concatenate([model(x).argmax(1).cpu().numpy(), numpy.array(scores[0])])",
}  # fmt: skip


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(dry, name):
    seen = dry("model, x = nn.Linear(8, 4).cuda(), torch.randn(3, 8).cuda()\n", IDIOMS[name])
    assert any(
        call.name in ("aten.addmm", "aten.mm", "aten.embedding", "aten._embedding_bag") for call in seen.graph.calls
    )
    assert seen.peak_bytes > 0


CPU_JOB = """
    def main():
        model = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.Flatten(2),
            nn.Linear(225, 128), nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), nn.Linear(128, 10),
        )
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(32, 3, 32, 32)).logsumexp(-1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_peak_memory_matches_a_real_cpu_run(real, tmp_path):
    measured = real(
        CPU_JOB,
        """
        import itertools
        with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            main()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        result = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())))
        """,
    )
    option = dryfit.plan(write_script(tmp_path, CPU_JOB, "main()"), on="local").options[0]
    assert option.peak_allocated_bytes == pytest.approx(measured, rel=0.02)
