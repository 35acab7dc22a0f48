"""Memory through real dry runs: what the peak is made of, and published peaks."""

from pathlib import Path

import pytest
from dry_runs import MIB, dry_run, write_script
from msgspec.structs import astuple

from dryfit.hardware.resolve import resolve
from dryfit.predict.memory import peaks

JOBS = Path(__file__).parents[2] / "accuracy" / "jobs"
LAYER_BYTES = 2048 * 2048 * 4
MODEL = "model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4))).cuda()\n"


def peak_of(seen, gpu="h100"):
    peak = peaks(seen.capture, resolve(gpu)[0], None)
    assert sum(astuple(peak.parts)) == peak.allocated_bytes
    return peak


@pytest.fixture
def parts(tmp_path):
    return lambda *sources: peak_of(dry_run(write_script(tmp_path, MODEL, *sources))).parts


def test_a_small_batch_peaks_in_the_update(parts):
    found = parts("""
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(100):
            model(torch.ones(2, 2048, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert astuple(found)[:4] == (4 * LAYER_BYTES, 4 * LAYER_BYTES, 8 * LAYER_BYTES, 0)
    assert found.temporaries_bytes == pytest.approx(4 * LAYER_BYTES + 64 * MIB, abs=MIB)


def test_frozen_weights_and_autocast_s_copies_are_weights(parts):
    found = parts("""
        model[1:].requires_grad_(False)
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9)
        for _ in range(100):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.ones(32768, 2048, device="cuda", dtype=torch.bfloat16)).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    # Backward has no use for the first layer's copy, since the batch needs no gradient.
    assert astuple(found)[:3] == (4 * LAYER_BYTES + 3 * LAYER_BYTES // 2, 0, LAYER_BYTES)
    assert found.activations_bytes >= 3 * 128 * MIB


def test_a_peak_in_evaluation_is_made_of_activations(parts):
    found = parts("""
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(100):
            model(torch.ones(2, 2048, device="cuda")).sum().backward()
            optimizer.step()
        with torch.no_grad():
            model(torch.ones(32768, 2048, device="cuda"))
    """)
    assert astuple(found)[:4] == (4 * LAYER_BYTES, 4 * LAYER_BYTES, 0, 3 * 256 * MIB)


def test_lora_keeps_state_for_its_adapters_alone(parts):
    pytest.importorskip("peft")
    found = parts("""
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=list("0123")))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(100):
            model(torch.ones(4096, 2048, device="cuda")).sum().backward()
            optimizer.step()
    """)
    adapter_bytes = 4 * 2 * 16 * 2048 * 4
    assert astuple(found)[:3] == (4 * LAYER_BYTES + adapter_bytes, adapter_bytes, 2 * adapter_bytes)


@pytest.mark.parametrize(
    ("arguments", "library", "measured_mib"),
    [
        ("distilbert/distilgpt2 --batch=30 --size=128 --optimizer=AdamW", "transformers", 7036),
        ("mobilenet_v3_large --batch=600 --size=86 --optimizer=Adagrad --classes=10", "torchvision", 5212),
    ],
)
def test_reserved_memory_agrees_with_xmem_s_runs(arguments, library, measured_mib):
    """Stone-ResearchLife/xMem d61e0764, MIT: peaks on an RTX 3060."""
    pytest.importorskip(library)
    peak = peak_of(dry_run(JOBS / "plain_loop.py", *arguments.split()), "rtx-3060")
    assert peak.reserved_bytes / MIB == pytest.approx(measured_mib, rel=0.025)
