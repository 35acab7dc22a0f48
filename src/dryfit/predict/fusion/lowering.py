"""Replace each library node that Inductor can generate code for with loops."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dryfit.predict.fusion import normalisation, operators
from dryfit.predict.fusion.builder import Builder, in_fp32, one_byte_each
from dryfit.predict.fusion.dataflow import Kind, Loop, Node, Read, Value, users_of
from dryfit.predict.fusion.operators import short_name

Lowering = Callable[[Builder, Node], None]

# max_pointwise_cat_inputs in torch/_inductor/config.py.
_MOST_INLINED_PARTS = 8
# Philox takes ten rounds of multiplications for each draw.
_RANDOM_STEPS = 20


def lowered(nodes: Sequence[Node], builder: Builder) -> list[Node]:
    users = users_of(nodes)
    for node in nodes:
        if node.kind is not Kind.LIBRARY or not _lower(builder, node):
            builder.nodes.append(node)
        elif (last := builder.nodes[-1]).kind is Kind.CONCATENATION and _inlines(last, users, builder):
            last.kind = Kind.POINTWISE
    return sorted(builder.nodes, key=lambda node: node.origin)


def _lower(builder: Builder, node: Node) -> bool:
    """False if the node stays a library call, as it does when it is not of a form that its lowering knows."""
    lowering, start = _lowering_of(node), len(builder.nodes)
    if lowering is None:
        return False
    builder.source = node
    try:
        lowering(builder, node)
    except (LookupError, ValueError, ZeroDivisionError):
        del builder.nodes[start:]
        for value in node.outputs:
            value.maker = node
        return False
    return True


def _lowering_of(node: Node) -> Lowering | None:
    call, name = node.call, short_name(node.call)
    if not node.outputs or not operators.can_be_generated(call):
        return None
    if name.startswith("_foreach_"):
        return None if name in ("_foreach_norm", "_foreach_max") else _lists
    if name in _BY_NAME:
        return _BY_NAME[name]
    if operators.is_pointwise(call):
        return _pointwise
    return _reduction if operators.is_reduction(call) else None


def _step(builder: Builder, node: Node, reads: Sequence[Read], kind: Kind = Kind.POINTWISE) -> None:
    """The node's one output, from these reads. Writing a slice in place leaves the rest as it was."""
    name, (result,) = short_name(node.call), node.outputs
    if before := [read for read in node.reads if read.value.storage is result.storage]:
        kind, reads = Kind.SCATTER, [before[0].scattered(0), *reads]
    builder.add(
        kind,
        reads,
        result,
        steps=operators.STEPS.get(name, 1),
        transcendental=name in operators.TRANSCENDENTAL,
        recomputable=kind is Kind.POINTWISE and name not in operators.NEVER_RECOMPUTED,
    )


def _pointwise(builder: Builder, node: Node) -> None:
    name = short_name(node.call)
    ignored = ("self", "out") if name == "copy" or name in operators.FILLS else ("out",)
    _step(builder, node, node.named(*{each.name for each in node.call.inputs}.difference(ignored)))


def _self_gated(builder: Builder, node: Node) -> None:
    """The input is widened and then used twice. After a batch norm, that is enough to have it stored in fp32."""
    operand = in_fp32(node.call.outputs[0])
    widened = builder.pointwise(node.reads[:1], operand)
    _step(builder, node, [widened, builder.pointwise([widened], operand)])


def _random(builder: Builder, node: Node) -> None:
    """Dropout on a CPU is recorded as draws of zeros and ones, which the compiler keeps as booleans."""
    name, operand = short_name(node.call), node.outputs[0].operand
    shapes_only = node.call.name != "aten.bernoulli"
    reads = node.named("p", "mean", "std") if shapes_only else node.reads
    drawn = one_byte_each(operand) if name == "bernoulli" else operand
    _step(builder, node, [builder.add(Kind.RANDOM, reads, drawn, steps=_RANDOM_STEPS)])


def _dropout(builder: Builder, node: Node) -> None:
    result, mask = node.outputs
    builder.pointwise([node.reads[0], builder.add(Kind.RANDOM, [], mask, steps=_RANDOM_STEPS)], result, 2)


def _threshold_backward(builder: Builder, node: Node) -> None:
    """The comparison needs no gradient, so the forward pass may make it and save one byte for each element."""
    gradient, source = node.reads
    mask = builder.pointwise([source], one_byte_each(node.call.inputs[1]))
    if (maker := source.value.maker) and not maker.backward and node.backward:
        comparison = builder.nodes[-1]
        comparison.origin, comparison.backward, comparison.optional = maker.origin, False, True
    builder.pointwise([gradient, mask], node.outputs[0])


def _move(builder: Builder, node: Node) -> None:
    _step(builder, node, [read.scattered() for read in node.reads])


def _gather(builder: Builder, node: Node) -> None:
    table, *indices = node.reads
    _step(builder, node, [table.scattered(node.call.outputs[0].elements / node.call.inputs[0].elements), *indices])


def _embedding_backward(builder: Builder, node: Node) -> None:
    """Zeros, and then atomic additions."""
    result, elements = node.outputs[0], node.call.inputs[0].elements
    result.storage.shared = True
    zeros = builder.add(Kind.POINTWISE, [], Value(result.operand, result.storage))
    builder.add(
        Kind.SCATTER, [zeros.scattered(elements / result.operand.elements), *node.reads], result, Loop(elements)
    )


def _concatenate(builder: Builder, node: Node) -> None:
    builder.add(Kind.CONCATENATION, [read.scattered() for read in node.reads], node.outputs[0])


def _inlines(node: Node, users: dict[Value, list[Node]], builder: Builder) -> bool:
    """Triton picks among a few inputs with masks, if that lets it fuse with what comes after or before."""
    if builder.target.is_cpu or len(node.reads) > _MOST_INLINED_PARTS:
        return False
    consumers = users.get(node.outputs[0], [])
    unshared = all(len(users.get(read.value, [])) <= 1 or read.share < 1 for read in node.reads)
    return unshared or (bool(consumers) and all(operators.is_pointwise(user.call) for user in consumers))


def _taps(node: Node) -> int:
    window, axes = node.call.attributes.get("kernel_size"), len(node.call.outputs[0].shape) - 2
    if window is None:
        return operators.STEPS.get(short_name(node.call), 4)
    return int(window[0] ** axes if len(window) == 1 else math.prod(window))


def _window(builder: Builder, node: Node) -> None:
    """A pool's backward pass needs only the shape of its input."""
    builder.add(Kind.WINDOW, [node.reads[0].scattered()], node.outputs[0], steps=_taps(node))


def _max_pool(builder: Builder, node: Node) -> None:
    """The place of each maximum within its window takes one byte, where the eager index takes eight."""
    (result, indices), source = node.outputs, [node.reads[0].scattered()]
    builder.add(Kind.WINDOW, source, result, steps=_taps(node))
    offsets = builder.add(Kind.WINDOW, source, one_byte_each(indices.operand, "int8"), steps=_taps(node))
    builder.pointwise([offsets], indices)


def _max_pool_backward(builder: Builder, node: Node) -> None:
    reads = [read.scattered() for read in node.named("grad_output", "indices")]
    builder.add(Kind.WINDOW, reads, node.outputs[0], steps=_taps(node))


def _reduction(builder: Builder, node: Node) -> None:
    source, axes = node.call.inputs[0], node.call.attributes.get("dim")
    loop = builder.loop_over(source, [axes] if isinstance(axes, int) else axes or range(len(source.shape)))
    for result in node.outputs:
        builder.reduce(node.reads, loop, result, transcendental=short_name(node.call) in operators.TRANSCENDENTAL)


def _lists(builder: Builder, node: Node) -> None:
    node.kind, node.loop = Kind.LISTS, Loop(sum(value.operand.elements for value in node.outputs))
    builder.nodes.append(node)


def _convolution(builder: Builder, node: Node) -> None:
    """On a GPU the bias is added by whatever comes next. oneDNN adds it for nothing."""
    bias, result = node.named("bias"), node.outputs[0]
    if not bias or builder.target.is_cpu:
        builder.nodes.append(node)
        return
    call, product = replace(node.call, inputs=node.call.inputs[:2]), Value.like(result.operand)
    builder.nodes.append(Node(Kind.LIBRARY, call, node.origin, node.backward, node.reads[:2], [product]))
    # Lowering adds this step after the partitioner has chosen, which sees the sum as the convolution's own result.
    builder.add(Kind.POINTWISE, [Read(product), *bias], result)


_BY_NAME: dict[str, Lowering] = {
    **normalisation.DECOMPOSITIONS,
    **dict.fromkeys(operators.RANDOM, _random),
    **dict.fromkeys(operators.SELF_GATED, _self_gated),
    **dict.fromkeys(operators.MOVES, _move),
    **dict.fromkeys(operators.GATHERS, _gather),
    **dict.fromkeys(operators.WINDOWS, _window),
    **dict.fromkeys(("cat", "stack"), _concatenate),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _max_pool),
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "native_dropout": _dropout,
    "threshold_backward": _threshold_backward,
    "embedding_dense_backward": _embedding_backward,
    "convolution": _convolution,
}
