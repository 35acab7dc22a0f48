"""``dryfit machine --calibrate``: real probes in a real child, briefly, and what is made of their readings."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace
from workloads import mlp_job

import dryfit
from dryfit.calibrate import calibrating
from dryfit.calibrate.expectation import expect
from dryfit.calibrate.factors import cpu_factors, gpu_factors
from dryfit.calibrate.probing import time_probes
from dryfit.calibrate.readings import Gap, Timing
from dryfit.calibrate.tasks import TimeProbes
from dryfit.cli import main
from dryfit.hardware.calibration import Calibration, CpuCalibration, GpuCalibration
from dryfit.hardware.calibration_file import path_for
from dryfit.hardware.local import local_machine
from dryfit.hardware.resolve import resolve
from dryfit.predict.cpu_constants import cpu_constants


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRYFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "cache"


@pytest.fixture
def briefly(monkeypatch):
    """The other tests are running too, so no machine is too busy."""
    for name, value in {"_ROUNDS": 1, "_PROBE_SECONDS": 1e-3, "_TOLERATED_SHARE": 1e6, "BUDGET_SECONDS": 300}.items():
        monkeypatch.setattr(calibrating, name, value)


@pytest.fixture(scope="module")
def probes():
    """One round on two threads, with the GPU's probes run on the CPU."""
    before = torch.get_num_threads(), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    readings = list(time_probes(TimeProbes(2, True, 1, 1e-4), torch.device("cpu")))
    threads, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before
    torch.set_num_threads(threads)
    return [replace(each, others_vcpus=0) for each in readings]


@pytest.fixture
def stored(probes, monkeypatch):
    monkeypatch.setattr(calibrating, "probe_readings", lambda *_: [each for each in probes if each.part == "cpu"])
    dryfit.machine(calibrate=True)
    return path_for(local_machine())


def taking(kernel, seconds):
    return replace(kernel, wall=Timing(seconds, seconds, seconds, 1))


def local_option():
    return dryfit.plan(mlp_job(gpu=None), on="local").options[0]


def test_later_plans_use_a_calibration(briefly, cache, capsys):
    before = local_option()
    assert main(["machine", "--calibrate", "--json", "-"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [str(path) for path in cache.iterdir()] == [report["calibration"]["path"]]
    assert (report["devices"][0]["basis"], report["calibration"]["unmeasured"]) == ("calibrated", [])
    assert report["machine"]["calibration"]["cpu"] == asdict(local_machine().calibration.cpu)
    assert (before.basis != "calibrated", local_option().basis) == (True, "calibrated")
    assert local_option().step_seconds != before.step_seconds
    assert f"with torch {torch.__version__}" in " ".join(repr(dryfit.machine()).split())


def test_looking_stores_nothing_and_needs_no_torch(cache):
    code = "import sys, dryfit; print(dryfit.machine()); assert 'torch' not in sys.modules"
    page = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "dryfit machine --calibrate" in page and "predicted" in page
    assert not cache.exists()


def test_every_factor_has_its_probe(probes):
    for part, factors in {"cpu": CpuCalibration, "gpu": GpuCalibration}.items():
        assert sorted(each.kernel.name for each in probes if each.part == part) == sorted(factors.__struct_fields__)


@settings(max_examples=8)
@given(st.fixed_dictionaries(dict.fromkeys(CpuCalibration.__struct_fields__, st.floats(0.5, 2))))
def test_a_cpu_s_factors_predict_its_probes(probes, factors):
    machine = replace(resolve("epyc-9655")[0], cores=2)

    def seconds(kernel, calibration):
        predicted = expect(kernel.calls, replace(machine, calibration=Calibration(cpu=calibration))).wall_seconds
        return predicted / cpu_constants().probe_speedups[kernel.name]

    truth = CpuCalibration(**factors)
    kernels = [taking(each.kernel, seconds(each.kernel, truth)) for each in probes if each.part == "cpu"]
    found = cpu_factors(kernels, machine)
    assert (found.matrix, found.host) == pytest.approx((truth.matrix, truth.host), rel=0.05)
    assert [seconds(each, found) / each.wall.median_seconds for each in kernels] == pytest.approx([1] * 11, rel=0.2)


def test_a_gpu_s_factors_predict_its_probes(probes):
    (machine,) = resolve("t4")
    slow = replace(machine, calibration=Calibration(gpu=GpuCalibration(fp32=0.5, tensor=0.5, memory=0.5, launch=0.5)))
    kernels = [each.kernel for each in probes if each.part == "gpu"]
    # The host is slower than the GPU, so only the time behind a stall tells of the GPU.
    kernels = [
        replace(each, host_seconds=1, device_seconds=expect(each.calls, slow).device_seconds) for each in kernels
    ]
    found = replace(machine, calibration=Calibration(gpu=gpu_factors(kernels, machine)))
    assert found.calibration.gpu.launch == pytest.approx(0.5, rel=0.1)
    for kernel in kernels:
        assert expect(kernel.calls, found).device_seconds == pytest.approx(kernel.device_seconds, rel=0.1)


def test_a_gpu_that_was_not_measured_is_named(probes):
    readings = [Gap("gpu", "skipped", "torch 2.9 sees no GPU"), *(each for each in probes if each.part == "cpu")]
    file = calibrating.calibration_from(readings, resolve("t4")[0])
    assert (file.calibration.gpu, file.unmeasured) == (None, ("the GPU: torch 2.9 sees no GPU",))
    assert calibrating.calibration_from(probes, resolve("t4")[0]).calibration.gpu


def test_a_busy_machine_keeps_its_old_calibration(stored, probes, monkeypatch):
    kept = stored.read_bytes()
    busy = [replace(each, others_vcpus=os.cpu_count() + 1) for each in probes]
    monkeypatch.setattr(calibrating, "probe_readings", lambda *_: busy)
    with pytest.raises(dryfit.DryfitError, match=r"Other programs were using .* Nothing was stored"):
        dryfit.machine(calibrate=True)
    assert stored.read_bytes() == kept


def test_a_disturbed_round_is_left_out(probes):
    quiet, machine = [each for each in probes if each.part == "cpu"], local_machine()
    disturbed = [replace(each, others_vcpus=1e4, kernel=taking(each.kernel, 9)) for each in quiet]
    mixed = calibrating.calibration_from([*disturbed, *quiet, *disturbed], machine)
    assert mixed == calibrating.calibration_from(quiet, machine)


def test_a_busy_gpu_is_not_measured(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\ncase $1 in --id=GPU-a) echo 93;; *) echo "0, GPU-a, Tesla T4, 15360, [N/A]";; esac')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [device.device for device in dryfit.machine().profile.devices] == ["gpu", "cpu"]
    with pytest.raises(dryfit.DryfitError, match="GPU 93% busy"):
        dryfit.machine(calibrate=True)


def test_the_budget_holds_and_what_it_cut_is_named(probes, monkeypatch, cache):
    cut = calibrating.calibration_from([probes[0], Gap("", "skipped", "ran out")], local_machine())
    assert "the CPU's matrix rate: ran out" in cut.unmeasured and cut.calibration.cpu.matrix == 1
    monkeypatch.setattr(calibrating, "BUDGET_SECONDS", 0.01)
    with pytest.raises(dryfit.DryfitError, match="Nothing could be measured: stopped unfinished"):
        dryfit.machine(calibrate=True)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:100], "cannot be read"),
        (lambda text: "", "cannot be read"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "cannot be read"),
        (lambda text: text.replace('"matrix": ', '"matrix": -'), "cannot be read"),
        (lambda text: text.replace('"vcpus": ', '"vcpus": 7'), "other hardware"),
        (lambda text: text.replace('"dryfit_version": "', '"dryfit_version": "9'), "measured for dryfit 9"),
    ],
)
def test_a_file_that_does_not_hold_is_named_and_not_used(stored, change, reason):
    stored.write_text(change(stored.read_text()))
    assert local_machine().calibration is None
    assert reason in dryfit.machine().profile.calibration.ignored_because
    assert "stored calibration does not hold" in " ".join(repr(dryfit.plan(mlp_job(gpu=None), on="local")).split())


def test_a_file_that_an_editor_saved_still_holds(stored):
    calibration = local_machine().calibration
    stored.write_text(stored.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert local_machine().calibration == calibration != None  # noqa: E711


def test_each_quota_of_cores_has_its_own_calibration(stored, monkeypatch):
    with monkeypatch.context() as quota:
        quota.setattr("dryfit.hardware.cgroup.cpu_limit", lambda: 0.5)
        assert local_machine().calibration is None
        assert "with other cores" in local_machine().assumed[-1]
        dryfit.machine(calibrate=True)
    assert len(list(stored.parent.iterdir())) == 2
    assert local_machine().calibration


def test_what_would_waste_the_minute_is_refused_first(cache, monkeypatch, capsys):
    assert main(["machine", "--calibrate", "--json", str(cache / "missing" / "out.json")]) == 2
    cache.write_text("a file, and no folder")
    assert main(["machine", "--calibrate"]) == 2
    monkeypatch.setattr(calibrating, "find_spec", lambda _: None)
    assert main(["machine", "--calibrate"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert [
        phrase in line for phrase, line in zip(("no directory", "DRYFIT_CACHE", "dryfit[torch]"), lines, strict=True)
    ] == [True] * 3
