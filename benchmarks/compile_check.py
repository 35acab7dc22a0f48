"""Set the model of torch.compile beside Inductor itself: ``python benchmarks/compile_check.py [NAME:MODE ...]``."""

import json
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from dryfit.capture.dry_run import DryRun
from dryfit.hardware.resolve import resolve
from dryfit.predict.estimate import estimate
from dryfit.predict.fusion import as_compiled
from dryfit.records.graph import FUSED
from dryfit.script.command import Script

HERE = Path(__file__).parent
CASES = """gpt:train gpt:infer gpt-masked:train gpt-matched:train gpt2:train bert:train llama:train llama:amp
    llama:infer vit:train resnet:train resnet:infer mobilenet:train mobilenet:infer densenet:train""".split()  # noqa: SIM905
COLUMNS = [(device, name) for device in ("cuda", "cpu") for name in ("kernels", "moved_bytes")]
COLUMNS += [("cpu", "saved_bytes"), ("cpu", "peak_bytes")]


def measured(cases):
    command = [sys.executable, HERE / "compile_real.py", *cases]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return [json.loads(line) for line in finished.stdout.splitlines()]


def predicted(case):
    """The same ops, recorded for the CPU, compiled for each device. TF32 lets attention match as it does there."""
    dry_run = DryRun(Script.parse([str(HERE / "compile_jobs.py"), *case.split(":")]))
    capture = dry_run.capture(None)
    return figures(dry_run.workload(), capture)


def without_setup(capture):
    """Some jobs build layers only to drop them, which the real measure never sees."""
    (phase,) = capture.phases
    end = next(at for at, op in enumerate(phase.graph.ops) if phase.graph.scopes[op.scope].compiled)
    buffers = tuple(replace(each, size_bytes=0) if each.freed_at <= end else each for each in phase.graph.buffers)
    return replace(capture, phases=(replace(phase, graph=replace(phase.graph, buffers=buffers)),))


def figures(workload, capture):
    capture = without_setup(capture)
    cpu, gpu = resolve("aws:c7i.2xlarge")[0], resolve("h100")[0]
    with_tf32 = replace(capture, phases=(replace(capture.phases[0], tf32_matmul=True),))
    on_cpu, on_gpu = (as_compiled(*each).phases[0].graph for each in ((capture, cpu), (with_tf32, gpu)))
    weights = sum(each.size_bytes for each in on_cpu.buffers if each.kind == "weight")
    peak_bytes = estimate(workload, capture, cpu).peak_allocated_bytes - weights
    return {"cpu": counts(on_cpu) | {"saved_bytes": saved(on_cpu), "peak_bytes": peak_bytes}, "cuda": counts(on_gpu)}


def typical_step(graph):
    return max(graph.spans, key=lambda span: (span.activity == "step") * span.repeats * (span.stop - span.start))


def counts(graph):
    span = typical_step(graph)
    calls = [call for op in graph.ops[span.start : span.stop] if (call := graph.calls[op.call]).name == FUSED]
    return {
        "kernels": sum(call.attributes["launches"] for call in calls),
        "moved_bytes": sum(each.distinct_bytes for call in calls for each in call.inputs + call.outputs),
    }


def saved(graph):
    span = typical_step(graph)
    turn = next((at for at in range(span.start, span.stop) if graph.scopes[graph.ops[at].scope].role == "backward"), 0)
    return sum(each.size_bytes for each in graph.buffers if span.start <= each.allocated_at < turn < each.freed_at)


def cell(name, ours, real):
    if name == "kernels":
        return f"{ours} / {real}"
    return f"{ours / real:.2f}" if ours else ""


def main(cases):
    print("| Job | GPU kernels | GPU traffic | CPU kernels | CPU traffic | Saved | Peak |\n" + "|---" * 7 + "|")
    for case, real in zip(cases, measured(cases), strict=True):
        ours = predicted(case)
        cells = [cell(name, ours[device][name], real[device][name]) for device, name in COLUMNS]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
