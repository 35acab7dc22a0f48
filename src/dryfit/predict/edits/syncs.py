"""Take out the waits for the device that a script makes in every step, and does not need."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit, at
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import SYNCHRONIZE, TO_DEVICE, TO_HOST, Call, Graph, Op, Sites
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

# By `via`: how the script's own line reads a tensor.
_READS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "__float__": "float()",
    "cpu": ".cpu()",
    "__format__": "printing",
    "__repr__": "printing",
}
# A wait that comes less often than this, for each step, is already the occasional log that we would advise.
_LEAST_PER_STEP = 0.5
_OUTSIDE = ("setup", "other")
_PASSES = ("forward", "evaluation")


class _Remedy(NamedTuple):
    words: str
    """With ``{}`` where the lines go."""
    site: str


def without_syncs(phase: GraphPhase) -> Edit | None:
    graph = phase.graph
    remedies = _remedies(phase)
    sends = any(graph.calls[call].name == TO_DEVICE for call in remedies) or _sends_without_blocking(graph)
    unpinned = [each for each in _step_loaders(phase) if sends and not phase.loaders[each].pin_memory]
    if not remedies and not unpinned:
        return None
    loaders = tuple(replace(each, pin_memory=each.pin_memory or n in unpinned) for n, each in enumerate(phase.loaders))
    advice = [*remedies.values(), *(_pinning(phase.loaders[each].location, graph.sites) for each in unpinned)]
    edited = replace(phase, graph=_rewritten(graph, set(remedies)), loaders=loaders)
    return Edit(edited, Change("remove-sync", _words(advice), changes_numerics=False))


def _remedies(phase: GraphPhase) -> dict[int, _Remedy]:
    """By call. Batches of other shapes make other calls of one line, so it is lines that are judged."""
    graph, has_loader = phase.graph, bool(_step_loaders(phase))
    found = {index: _remedy(call, graph.sites, has_loader) for index, call in enumerate(graph.calls) if call.syncs}
    candidates = {index: remedy for index, remedy in found.items() if remedy}
    counts, needed = defaultdict[_Remedy, float](float), set()
    for span in graph.spans:
        for position in range(span.start, span.stop) if span.activity == "step" and candidates else ():
            if remedy := candidates.get(graph.ops[position].call):
                counts[remedy] += span.repeats
                if _is_needed(phase, position):
                    needed.add(remedy)
    least = _LEAST_PER_STEP * phase.length.steps
    return {index: each for index, each in candidates.items() if counts[each] >= least and each not in needed}


def _remedy(call: Call, sites: Sites, has_loader: bool) -> _Remedy | None:
    site, via, library = (str(call.attributes.get(name, "")) for name in ("site", "via", "library"))
    if library:
        return _framework_remedy(call, library, via, sites)
    if call.name == SYNCHRONIZE and via == "synchronize":
        return _Remedy("remove synchronize(){}", site)
    if call.name == TO_DEVICE and via in ("to", "copy_") and call.inputs[0].shape:
        pin = "" if has_loader or call.attributes.get("pinned") else ".pin_memory() and "
        return _Remedy(f"send the batch with {pin}non_blocking=True{{}}", site)
    if call.name != TO_HOST or via not in _READS:
        return None
    if call.inputs[0].elements > 1 and via == "cpu":
        return _Remedy('use .to("cpu", non_blocking=True){}, and synchronize before reading the copies', site)
    return _Remedy("keep values on the GPU and read them only every 50 steps or so{}", f"{_READS[via]} at {site}")


def _framework_remedy(call: Call, library: str, via: str, sites: Sites) -> _Remedy | None:
    sends_batch = call.name == TO_DEVICE and library == "accelerate.utils.operations"
    if sends_batch and sites.framework == "trainer":
        return _Remedy("set accelerator_config=dict(non_blocking=True) in TrainingArguments{}", sites.settings)
    if sends_batch:
        words = "pass dataloader_config=DataLoaderConfiguration(non_blocking=True) to Accelerator{}"
        return _Remedy(words, sites.settings)
    if library == "transformers.trainer" and via == "__bool__":
        return _Remedy("set logging_nan_inf_filter=False in TrainingArguments{}", sites.settings)
    if library.endswith("fabric.utilities.apply_func") and via == "item":
        return _Remedy("log without prog_bar=True, or raise the progress bar's refresh_rate{}", sites.settings)
    return None


def _pinning(location: str, sites: Sites) -> _Remedy:
    if sites.framework == "trainer":
        return _Remedy("set dataloader_pin_memory=True in TrainingArguments{}", sites.settings)
    return _Remedy("pass pin_memory=True to the DataLoader{}", location)


def _is_needed(phase: GraphPhase, position: int) -> bool:
    """A read inside a model, or between two passes, may decide what runs next, as an agent's action does."""
    graph, op = phase.graph, phase.graph.ops[position]
    if graph.scopes[op.scope].role not in _OUTSIDE or graph.scopes[op.scope].on_host:
        return True
    if graph.calls[op.call].name != TO_HOST:
        return False
    sides = (range(position, -1, -1), range(position, len(graph.ops)))
    return not phase.trains or all(next(_roles(graph, side), None) in _PASSES for side in sides)


def _roles(graph: Graph, positions: range) -> Iterator[str]:
    return (role for each in positions if (role := graph.scopes[graph.ops[each].scope].role) not in _OUTSIDE)


def _step_loaders(phase: GraphPhase) -> list[int]:
    steps = (span for span in phase.graph.spans if span.activity == "step")
    return sorted({work.loader for span in steps for work in span.host_work if work.loader is not None})


def _sends_without_blocking(graph: Graph) -> bool:
    return any(call.name == TO_DEVICE and not call.syncs for call in graph.calls)


def _rewritten(graph: Graph, calls: set[int]) -> Graph:
    rewriter = Rewriter(graph)
    total = rewriter.new_scalar(kept_until=len(graph.ops))
    for position, op in enumerate(graph.ops):
        if op.call in calls:
            rewriter.replace_op(position, _without_waiting(rewriter, op, total))
    return rewriter.finish()


def _without_waiting(rewriter: Rewriter, op: Op, total: Tensor) -> list[Op]:
    call = rewriter.calls[op.call]
    if call.name == SYNCHRONIZE:
        return []
    if call.name == TO_DEVICE or (call.inputs[0].elements > 1 and call.attributes["via"] == "cpu"):
        attributes = call.attributes | {"non_blocking": True, "pinned": True}
        return [replace(op, call=rewriter.call_id(replace(call, attributes=attributes, syncs=False)))]
    if call.attributes.get("library") or call.inputs[0].elements > 1:
        return []
    inputs = total.passed_as("self", written=True), Tensor(op.inputs[0], call.inputs[0]).passed_as("other")
    return [rewriter.new_op("aten.add_", op.scope, inputs, (total,), "pointwise")]


def _words(advice: list[_Remedy]) -> str:
    sites: dict[str, list[str]] = {}
    for words, site in advice:
        sites.setdefault(words, []).append(site)
    return "; ".join(words.format(at(*lines)) for words, lines in sites.items())
