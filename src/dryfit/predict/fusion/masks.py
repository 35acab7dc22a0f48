"""Transformers builds an attention mask under ``torch.compile`` where eager code finds that it needs none.

Its check, in masking_utils.py, reads a value back and so is skipped while tracing. Attention then has a mask to
read, no causal shortcut, and copies of its keys and values for every head.
"""

from dryfit.predict.fusion.dataflow import dense
from dryfit.predict.rewriting import Rewriter, Tensor
from dryfit.records.graph import TO_HOST, Call, Graph, Op

_ATTENTION = "aten._scaled_dot_product_"
_SHARED = ("key", "value")


def with_traced_masks(graph: Graph) -> Graph:
    checks = {n for n, call in enumerate(graph.calls) if _is_mask_check(call)}
    if not checks:
        return graph
    masker, unmasked = _Masker(graph), {n for n, call in enumerate(graph.calls) if _is_unmasked(call)}
    for span in graph.spans:
        skipped = False
        for position, op in enumerate(graph.ops[span.start : span.stop], span.start):
            if op.call in checks and graph.scopes[op.scope].compiled:
                skipped = True
                masker.skip_check(position)
            elif op.call in unmasked and skipped and graph.scopes[op.scope].compiled:
                masker.mask(position)
    return masker.rewriter.finish()


def _is_mask_check(call: Call) -> bool:
    return call.name == TO_HOST and call.attributes.get("library") == "transformers.masking_utils"


def _is_unmasked(call: Call) -> bool:
    has_mask = any(operand.name in ("attn_bias", "attn_mask") for operand in call.inputs)
    return call.name.startswith(_ATTENTION) and not has_mask and "library" not in call.attributes


class _Masker:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.rewriter = graph, Rewriter(graph)
        self._masks: dict[tuple[int, ...], Tensor] = {}
        self._repeated: dict[tuple[str, int], Tensor] = {}

    def skip_check(self, position: int) -> None:
        self.rewriter.replace_op(position, [])
        self._masks = {}

    def mask(self, position: int) -> None:
        op, before, after = self._graph.ops[position], list[Op](), list[Op]()
        call = self._graph.calls[op.call]
        inputs = {each.name: Tensor(buffer, each) for buffer, each in zip(op.inputs, call.inputs, strict=True)}
        outputs = list(map(Tensor, op.outputs, call.outputs))
        query, key = inputs["query"].operand, inputs["key"].operand
        mask = self._mask((query.shape[0], 1, query.shape[2], key.shape[2]), inputs["query"], op.scope, before)
        for index, name in enumerate(_SHARED if key.shape[1] < query.shape[1] else (), 1):
            inputs[name] = self._for_every_head(inputs[name], query.shape[1], op.scope, before)
            if call.name.endswith("_backward"):
                outputs[index] = self._summed_into(outputs[index], query.shape[1], op.scope, after)
        on_cpu = "for_cpu" in call.name
        name, given = call.name if on_cpu else call.name.replace("flash", "efficient"), list(inputs.values())
        given.append(mask.passed_as("attn_mask" if on_cpu else "attn_bias"))
        masked = self.rewriter.new_op(name, op.scope, given, outputs, **{**call.attributes, "is_causal": False})
        self.rewriter.replace_op(position, [*before, masked, *after])

    def _new(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        operand = dense(shape, like.operand.dtype, like.operand.element_bytes)
        return Tensor(self.rewriter.new_buffer(operand.distinct_bytes, "activation"), operand)

    def _mask(self, shape: tuple[int, ...], like: Tensor, scope: int, ops: list[Op]) -> Tensor:
        if shape not in self._masks:
            self._masks[shape] = self._new(shape, like)
            ops.append(self.rewriter.new_op("aten.full", scope, [], [self._masks[shape]]))
        return self._masks[shape]

    def _with_heads(self, tensor: Tensor, heads: int) -> Tensor:
        batch, _, *rest = tensor.operand.shape
        return self._new((batch, heads, *rest), tensor)

    def _for_every_head(self, tensor: Tensor, heads: int, scope: int, ops: list[Op]) -> Tensor:
        key = tensor.operand.name, tensor.buffer
        if key not in self._repeated:
            self._repeated[key] = self._with_heads(tensor, heads)
            ops.append(self.rewriter.new_op("aten.repeat", scope, [tensor.passed_as("self")], [self._repeated[key]]))
        return self._repeated[key].passed_as(tensor.operand.name)

    def _summed_into(self, gradient: Tensor, heads: int, scope: int, ops: list[Op]) -> Tensor:
        wide, (batch, groups, *rest) = self._with_heads(gradient, heads), gradient.operand.shape
        grouped = dense((batch, groups, heads // groups, *rest), wide.operand.dtype, wide.operand.element_bytes, "self")
        ops.append(self.rewriter.new_op("aten.sum", scope, [wide._replace(operand=grouped)], [gradient], dim=[2]))
        return wide
