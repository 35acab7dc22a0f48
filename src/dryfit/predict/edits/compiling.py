"""Compile the model. Only the scopes change here: ``fusion`` works out the kernels, for each kind of device."""

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit, at
from dryfit.records.graph import Graph, Scope, Sites
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase


def compiled(phase: GraphPhase) -> Edit | None:
    graph = phase.graph
    in_model = list(filter(_in_model, graph.scopes))
    if not in_model or any(scope.compiled for scope in in_model) or _differentiates_twice(graph):
        return None
    scopes = tuple(replace(scope, compiled=True) if _in_model(scope) else scope for scope in graph.scopes)
    # Fused kernels round less often and in another order, and dropout draws other numbers.
    change = Change("compile", _words(graph.sites) + _proviso(phase), changes_numerics=True)
    return Edit(replace(phase, graph=replace(graph, scopes=scopes)), change)


def _in_model(scope: Scope) -> bool:
    return bool(scope.module) and scope.role in ("forward", "evaluation", "backward", "recompute")


def _differentiates_twice(graph: Graph) -> bool:
    """AOTAutograd refuses a double backward, which shows as a gradient op that itself makes an autograd node."""
    gradients = {index for index, call in enumerate(graph.calls) if "_backward" in call.name}
    return any(op.node > 0 and op.call in gradients for op in graph.ops)


def _proviso(phase: GraphPhase) -> str:
    """A dry run sees neither graph breaks nor recompiling, and these make them likely."""
    if phase.longest_batch:
        return "; batches differ in shape, so it may compile again and gain less"
    calls = (call for call in phase.graph.calls if not call.name.startswith("dryfit."))
    if any(not call.name.startswith("aten.") or "library" in call.attributes for call in calls):
        return "; other libraries' kernels may break the graph and cut the gain"
    return ""


def _words(sites: Sites) -> str:
    if sites.framework == "trainer":
        return f"pass torch_compile=True to TrainingArguments{at(sites.settings)}"
    if sites.framework == "lightning":
        return f"pass torch.compile(model) to the Trainer{at(sites.settings)}"
    return f"set model = torch.compile(model) before its first call{at(sites.model)}"
