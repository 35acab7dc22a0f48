"""Lower precision for a float32 script: autocast, or TF32 for its matrix products."""

from msgspec.structs import replace

from dryfit.errors import DryfitError
from dryfit.predict.edits.edit import Edit, at
from dryfit.predict.edits.optimizer_updates import lightning_clips
from dryfit.predict.edits.precision_attention import with_fused_attention
from dryfit.predict.edits.precision_flash import in_flash_layouts
from dryfit.predict.edits.precision_regions import under_autocast
from dryfit.predict.edits.precision_rules import POLICIES, Policy, has_half_products
from dryfit.predict.edits.precision_scaler import with_scaler
from dryfit.predict.rewriting import HALF_TYPES
from dryfit.records.graph import Graph
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

_LOWERED = tuple(name for name, policy in POLICIES.items() if policy is Policy.LOWER)
_MATRIX_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten.addbmm", "aten._grouped_mm")
# Autocast fails on these unless the script changes with it.
_ALSO_NEEDED = {
    "aten.binary_cross_entropy": "compute the binary cross-entropy from logits",
    "aten._fft_r2c": "call .float() before each FFT",
}


def mixed_precision(phase: GraphPhase, dtype: str) -> Edit | None:
    """The forward pass and the loss under ``torch.autocast``, with a GradScaler for float16."""
    if dtype not in HALF_TYPES:
        raise DryfitError(f"Mixed precision is in bfloat16 or float16, not {dtype!r}.")
    graph = phase.graph
    if has_half_products(graph) or not _runs_in_float32(graph, _LOWERED):
        return None
    if any("fused" in each.options for each in graph.sites.optimizers) and lightning_clips(graph):
        return None
    scales = dtype == "float16" and phase.trains
    # Flash attention needs Ampere, as bfloat16 does. Float16 is for the GPUs before it.
    edited = under_autocast(in_flash_layouts(with_fused_attention(graph)) if dtype == "bfloat16" else graph, dtype)
    change = Change("mixed-precision", _words(graph, dtype, scales), changes_numerics=True)
    return Edit(replace(phase, graph=with_scaler(edited) if scales else edited), change)


def tf32(phase: GraphPhase) -> Edit | None:
    """The graph stays as it is. Convolutions have a switch of their own, which is on by default."""
    sites = phase.graph.sites
    if phase.tf32_matmul or not _runs_in_float32(phase.graph, _MATRIX_PRODUCTS):
        return None
    if sites.framework == "trainer":
        words = f"set tf32=True in TrainingArguments{at(sites.settings)}"
    else:
        words = f'call torch.set_float32_matmul_precision("high") before the model runs{at(sites.model)}'
    return Edit(replace(phase, tf32_matmul=True), Change("tf32", words, changes_numerics=True))


def _runs_in_float32(graph: Graph, names: tuple[str, ...]) -> bool:
    calls = {n for n, call in enumerate(graph.calls) if call.name in names and call.inputs[0].dtype == "float32"}
    scopes = {n for n, scope in enumerate(graph.scopes) if scope.role != "setup" and not scope.on_host}
    return bool(calls) and any(op.call in calls and op.scope in scopes for op in graph.ops)


def _words(graph: Graph, dtype: str, scales: bool) -> str:
    sites, short = graph.sites, "bf16" if dtype == "bfloat16" else "fp16"
    if sites.framework == "trainer":
        words = f"set {short}=True in TrainingArguments{at(sites.settings)}"
    elif sites.framework == "lightning":
        words = f'pass precision="{short.removeprefix("fp")}-mixed" to the Trainer{at(sites.settings)}'
    elif sites.framework == "accelerate":
        words = f'pass mixed_precision="{short}" to Accelerator{at(sites.settings)}'
    else:
        trains = any(scope.role == "backward" for scope in graph.scopes)
        evaluates = trains and any(span.activity == "evaluation" for span in graph.spans)
        words = f"run the model{at(sites.model)}{' and the loss' if trains else ''}"
        words += f' under torch.autocast("cuda", torch.{dtype}){", in evaluation too" if evaluates else ""}'
        words += f", and step through a torch.amp.GradScaler{at(sites.backward)}" if scales else ""
    names = {call.name for call in graph.calls}
    return ", and ".join([words, *(also for name, also in _ALSO_NEEDED.items() if name in names)])
