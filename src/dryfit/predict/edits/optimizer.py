"""``fused=True``: one kernel updates a whole parameter group, with no temporaries (torch/optim/adam.py and its kin)."""

from collections.abc import Iterator

from msgspec.structs import replace

from dryfit.predict.edits.edit import Edit, at
from dryfit.predict.edits.optimizer_updates import GRAD_SCALER, Update, lightning_clips, lists_like, updates_in
from dryfit.predict.edits.precision_rules import has_half_products
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import Graph, Op, OptimizerSite, Sites
from dryfit.records.plan import Change
from dryfit.records.workload import GraphPhase

_ADAM_STATE = ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
# Each optimizer's kernel, and what that calls its lists of state.
_KERNELS = {
    "Adam": ("aten._fused_adam_", _ADAM_STATE),
    "AdamW": ("aten._fused_adamw_", _ADAM_STATE),
    "Adagrad": ("aten._fused_adagrad_", ("state_sums",)),
    "SGD": ("aten._fused_sgd_", ("momentum_buffer_list",)),
}


def fused_optimizer(phase: GraphPhase) -> Edit | None:
    graph = phase.graph
    if not any(map(_can_fuse, graph.sites.optimizers)) or _has_sparse_gradients(graph):
        return None
    if has_half_products(graph) and lightning_clips(graph):
        return None
    fuser = _Fuser(graph)
    fused = list(dict.fromkeys(update.optimizer for update in updates_in(graph) if fuser.fuse(update)))
    if not fused:
        return None
    optimizers = tuple(replace(each, options=("fused",)) if each in fused else each for each in graph.sites.optimizers)
    edited = replace(fuser.rewriter.finish(), sites=replace(graph.sites, optimizers=optimizers))
    words = " and ".join(dict.fromkeys(_words(each, graph.sites) for each in fused))
    return Edit(replace(phase, graph=edited), Change("fused-optimizer", words, changes_numerics=False))


def _can_fuse(optimizer: OptimizerSite) -> bool:
    return optimizer.name in _KERNELS and not {"fused", "differentiable"}.intersection(optimizer.options)


def _has_sparse_gradients(graph: Graph) -> bool:
    return any(call.attributes.get("sparse") for call in graph.calls)


def _words(optimizer: OptimizerSite, sites: Sites) -> str:
    if sites.framework == "trainer" and optimizer.location == sites.model:  # `train()` made it
        if optimizer.name == "AdamW":
            return f'set optim="adamw_torch_fused" in TrainingArguments{at(sites.settings)}'
        return f"give the Trainer its own torch.optim.{optimizer.name}(..., fused=True){at(sites.model)}"
    instead = " in place of foreach=True" if "foreach" in optimizer.options else ""
    return f"pass fused=True to {optimizer.name}{instead}{at(optimizer.location)}"


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.rewriter = graph, Rewriter(graph)
        self._counters: dict[int, Tensor] = {}
        """By weight. A fused optimizer counts its steps on the device."""

    def fuse(self, update: Update) -> bool:
        """False, with nothing changed, where the optimizer or its tensors have no fused kernel."""
        graph = self._graph
        if not _can_fuse(update.optimizer):
            return False
        weights = update.tensors(graph, "weight")
        gradients = lists_like(weights, update.tensors(graph, "gradient"))
        if not gradients or not all("float" in each.operand.dtype for each in weights):
            return False
        kernel, state_names = _KERNELS[update.optimizer.name]
        lists = {"self": weights, "grads": gradients[0]}
        lists |= zip(state_names, lists_like(weights, update.tensors(graph, "optimizer")), strict=False)
        for position in update.positions:
            self.rewriter.replace_op(position, self._state_made_at(position))
        last = update.positions[-1]
        kernels = self._kernels(kernel, lists, graph.ops[last].scope, self._drop_scaler_sync(update))
        self.rewriter.replace_op(last, [*self.rewriter.ops_at(last), *kernels])
        return True

    def _state_made_at(self, position: int) -> list[Op]:
        """All that is left of an op. Its other results were temporaries."""
        op, ops = self._graph.ops[position], []
        for made in map(Tensor, op.outputs, self._graph.calls[op.call].outputs):
            if made.buffer < 0 or (buffer := self._graph.buffers[made.buffer]).allocated_at != position:
                continue
            if buffer.kind == "optimizer":
                ops.append(self.rewriter.new_op("aten.zeros", op.scope, (), (made,)))
            else:
                self.rewriter.drop_buffer(made.buffer)
        return ops

    def _drop_scaler_sync(self, update: Update) -> bool:
        """The kernel itself skips an update that overflowed, so the host need not ask."""
        before = update.positions.start - 1
        waits = self._graph.calls[self._graph.ops[before].call].attributes.get("library") == GRAD_SCALER
        if waits:
            self.rewriter.replace_op(before, ())
        return waits

    def _kernels(self, kernel: str, lists: dict[str, list[Tensor]], scope: int, scaled: bool) -> Iterator[Op]:
        tensors = [each.passed_as(name, written=True) for name, members in lists.items() for each in members]
        if kernel == "aten._fused_sgd_":
            yield self.rewriter.new_op(kernel, scope, tensors)
            return
        counters = [self._counter(weight.buffer) for weight in lists["self"]]
        counted = [each.passed_as("self", written=True) for each in counters]
        yield self.rewriter.new_op("aten._foreach_add_", scope, counted)
        yield self.rewriter.new_op(kernel, scope, tensors + [each.passed_as("state_steps") for each in counters])
        if scaled:
            yield self.rewriter.new_op("aten._foreach_sub_", scope, counted)

    def _counter(self, weight: int) -> Tensor:
        if weight not in self._counters:
            self._counters[weight] = self.rewriter.new_scalar("optimizer", self._graph.buffers[weight].freed_at)
        return self._counters[weight]
