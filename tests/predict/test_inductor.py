"""The compiler's model against Inductor itself, and against scripts that use it."""

import importlib.util
from pathlib import Path

import pytest
from dry_runs import Seen, dry_run, write_script
from networks import assert_sound

from dryfit.hardware.resolve import resolve
from dryfit.predict.fusion import as_compiled

CASES = ["gpt-masked:train", "gpt-matched:train", "resnet:infer"]


@pytest.fixture(scope="module")
def figures():
    path = Path(__file__).parents[2] / "benchmarks/compile_check.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    check = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(check)
    return {case: (check.predicted(case), real) for case, real in zip(CASES, check.measured(CASES), strict=True)}


@pytest.mark.parametrize("case", CASES)
def test_kernels_and_traffic_are_near_inductors(figures, case):
    ours, real = figures[case]
    assert ours["cuda"]["kernels"] == pytest.approx(real["cuda"]["kernels"], rel=0.2)
    assert ours["cuda"]["moved_bytes"] == pytest.approx(real["cuda"]["moved_bytes"], rel=0.1)
    assert ours["cpu"]["moved_bytes"] == pytest.approx(real["cpu"]["moved_bytes"], rel=0.2)


@pytest.mark.parametrize("case", CASES)
def test_memory_is_near_inductors_and_not_below(figures, case):
    ours, real = (each["cpu"] for each in figures[case])
    # Without a backward pass the peak is three tensors, and one is not written over where a block is cut.
    assert 0.99 <= ours["peak_bytes"] / real["peak_bytes"] <= (1.15 if case.endswith("train") else 1.35)
    if case.endswith("train"):
        assert 0.99 <= ours["saved_bytes"] / real["saved_bytes"] <= 1.05


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    source = """
        from torch.utils.checkpoint import checkpoint

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(8))
                self.last = nn.Sigmoid()

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).relu()
                x = torch.compiler.disable(lambda x: x.erf())(x)
                return checkpoint(self.last, x, use_reentrant=False)

        model = Net().cuda()
        model.compile()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        step = torch.compile(optimizer.step)
        for _ in range(100):
            for _ in range(2):
                x = model(torch.randn(8, 1024, device="cuda"))
                x = torch.compile(torch.sin, mode="reduce-overhead")(x)
                x = torch.compile(torch.cos, mode="max-autotune-no-cudagraphs")(x)
                x = torch.compile(backend="aot_eager")(torch.tan)(x)
                x = torch.compile(torch.sinh, backend="cudagraphs")(x)
                x = torch.compile(torch.cosh, options={"triton.cudagraphs": True})(x)
                x = torch.compile(torch.exp, backend=lambda graph, inputs: graph)(x)
                x.sum().backward()
            step()
            optimizer.zero_grad()
    """
    return dry_run(write_script(tmp_path_factory.mktemp("compiled"), source))


def test_modes_and_backends_are_recorded(script):
    found = {(call.name[5:], scope.role): (scope.compiled, scope.replayed) for call, scope, _ in script.ops()}
    expected = {
        ("relu", "forward"): (True, False),
        ("threshold_backward", "backward"): (True, False),
        ("add_", "backward"): (False, False),
        ("erf", "forward"): (False, False),
        ("sigmoid", "recompute"): (True, False),
        ("sin", "other"): (True, True),
        ("cos", "other"): (True, False),
        ("tan", "other"): (False, False),
        ("sinh", "other"): (False, True),
        ("cosh", "other"): (True, True),
        ("exp", "other"): (False, False),
    }
    assert {key: found.get(key) for key in expected} == expected
    assert [guess for guess in script.capture.guesses if "backend" in guess and "<lambda>" in guess]


def test_a_compiled_optimizer_is_a_few_kernels_without_temporaries(script):
    result = Seen(as_compiled(script.capture, resolve("h100")[0]))
    assert_sound(result.phase)
    updates = [call for call, scope, _ in result.ops("step") if scope.role == "optimizer" and call.kind != "view"]
    assert {call.name for call in updates} == {"dryfit.fused"}
    weights = script.bytes_of("weight")
    # It reads weights, gradients and two moments, and writes all but the gradients.
    moved = sum(each.distinct_bytes for each in updates[-1].inputs + updates[-1].outputs)
    assert moved == pytest.approx(7 * weights, rel=0.01)


def test_accumulation_waits_for_the_whole_backward_pass(script):
    result = Seen(as_compiled(script.capture, resolve("h100")[0]))
    names = [call.name for call, scope, _ in result.ops() if scope.role == "backward" and call.kind != "view"]
    first = names.index("aten.add_")
    assert names[first : first + 16] == ["aten.add_"] * 16
