"""Which axes of a call's operands are one and the same, written as einsum would write it.

Axes with equal labels grow together. An input's label that no output has is summed over. ``None`` marks an axis that
cannot be the batch, such as a filter's, or time in a recurrent layer.
"""

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from dryfit.records.graph import Call, Operand

Labels = Sequence[Hashable]
Rule = Callable[[Call], list[Labels]]

_PARAMETER = re.compile(r"(?!attn_).*(weight|bias)|running_|save_")
_MATRICES = {"self", "mat1", "mat2", "batch1", "batch2"}
COUNTING = frozenset({"nonzero", "masked_select", "_unique2", "unique_consecutive", "repeat_interleave"})
"""The length of their results depends on values, and is taken to grow with the batch."""


def short_name(call: Call) -> str:
    return call.name.removeprefix("aten.").removesuffix("_")


def labels_of(call: Call) -> list[Labels]:
    """For the inputs and then the outputs. A call of a form that its rule does not know cannot take a batch."""
    try:
        return _rule_for(call)(call)
    except (LookupError, ValueError):
        return list(map(_fixed, call.inputs + call.outputs))


def _rule_for(call: Call) -> Rule:
    name = short_name(call)
    if name in _RULES:
        return _RULES[name]
    if call.kind == "view" or name in COUNTING:
        return _unrelated
    if call.kind == "pointwise":
        return _broadcast
    if call.kind == "reduction" or ("dim" in call.attributes and _ranks_differ(call)):
        return _along_dim
    if "batch_norm" in name or name.endswith("_norm_backward"):
        return _with_parameter_outputs
    return _attention if name.startswith("_scaled_dot_product") else _alike


def _ranks_differ(call: Call) -> bool:
    return len({len(operand.shape) for operand in call.inputs + call.outputs}) > 1


def _fixed(operand: Operand) -> Labels:
    return [None] * len(operand.shape)


def _only(axis: int, operand: Operand) -> Labels:
    return ["batch" if at == axis else None for at in range(len(operand.shape))]


def _from_the_right(operand: Operand) -> Labels:
    return range(-len(operand.shape), 0)


def _unrelated(call: Call) -> list[Labels]:
    operands = call.inputs + call.outputs
    return [[(index, axis) for axis in range(len(each.shape))] for index, each in enumerate(operands)]


def _broadcast(call: Call) -> list[Labels]:
    return list(map(_from_the_right, call.inputs + call.outputs))


def _along_dim(call: Call) -> list[Labels]:
    """Reductions and their inverses, such as ``stack``: the operands of lower rank lack the axes in ``dim``."""
    operands = call.inputs + call.outputs
    every = range(max(len(each.shape) for each in operands))
    dims = {every[dim] for dim in np.ravel(call.attributes.get("dim", ())).tolist()}
    kept = [axis for axis in every if axis not in dims]
    return [every if len(each.shape) == len(every) else kept[: len(each.shape)] for each in operands]


def _alike(call: Call, data_outputs: int | None = None) -> list[Labels]:
    """For any other operator: an axis passes through if a result has it at the same place and size."""
    data = call.outputs[:data_outputs]
    passing = {label for each in data for label in enumerate(each.shape)}

    def labels(operand: Operand) -> Labels:
        if _PARAMETER.match(operand.name):
            return _fixed(operand)
        return [label if label in passing or not passing else None for label in enumerate(operand.shape)]

    return [*map(labels, call.inputs + data), *map(_fixed, call.outputs[len(data) :])]


def _with_parameter_outputs(call: Call) -> list[Labels]:
    """After the first result come statistics or gradients of weights, which sum over the batch."""
    return _alike(call, data_outputs=int(call.attributes.get("output_mask", [True])[0]))


def _attention(call: Call) -> list[Labels]:
    """The batch may be folded into the heads, or packed into one sequence whose parts attend only to themselves."""
    packed = call.inputs[0].shape[0] == 1 and "keys_per_query" in call.attributes
    axes = [0, 1, 2 if packed else None, None]
    # Vectors are the state of the random generator.
    return [axes[: len(each.shape)] if len(each.shape) > 1 else _fixed(each) for each in call.inputs + call.outputs]


def _pad(call: Call) -> list[Labels]:
    """A padded vector is a list of offsets into the batch, too small to matter."""
    return _unrelated(call) if len(call.outputs[0].shape) == 1 else _alike(call)


def _product(call: Call) -> list[Labels]:
    """Biases and scales broadcast over the result."""
    *_, left, right = (index for index, each in enumerate(call.inputs) if each.name in _MATRICES)
    letters = {left: "bik", right: "bkj"}
    operands = call.inputs + call.outputs
    return [
        _fixed(each) if each.name == "offs" else letters.get(index, "bij")[3 - len(each.shape) :]
        for index, each in enumerate(operands)
    ]


def _by_index(*follow_the_index: str) -> Rule:
    """Along ``dim``, the operands named are as long as the index. A result has no name."""

    def rule(call: Call) -> list[Labels]:
        axes = range(len(call.inputs[0].shape))
        picked = ["picked" if axis == axes[call.attributes["dim"]] else axis for axis in axes]

        def labels(operand: Operand) -> Labels:
            if operand.name not in ("index", *follow_the_index):
                return axes
            return picked if len(operand.shape) == len(axes) else ["picked"] * len(operand.shape)

        return list(map(labels, call.inputs + call.outputs))

    return rule


def _index(call: Call) -> list[Labels]:
    source, *indices = call.inputs
    picked, result = _picked(source, indices, call.outputs[0])
    return [range(len(source.shape)), *picked, result]


def _index_put(call: Call) -> list[Labels]:
    target, *indices, values = call.inputs
    whole = range(len(target.shape))
    if indices[0].dtype == "bool" or values.elements == 1:
        return [whole, *_unrelated(call)[1:-1], whole]
    picked, written = _picked(target, indices, values)
    return [whole, *picked, written, whole]


def _picked(table: Operand, indices: Sequence[Operand], result: Operand) -> tuple[list[Labels], Labels]:
    """A call does not record which axes were indexed, so this finds the first that explain the result's shape."""
    shape, rank, count = np.broadcast_shapes(*(each.shape for each in indices)), len(table.shape), len(indices)
    candidates = [(*table.shape[:at], *shape, *table.shape[at + count :]) for at in range(rank - count + 1)]
    first = candidates.index(result.shape)
    # One pick for each row, as in x[arange(n), last], keeps the rows.
    picked: Labels = [first] if shape == table.shape[first : first + 1] else range(-len(shape), 0)
    of_indices = [picked[len(shape) - len(each.shape) :] for each in indices]
    return of_indices, [*range(first), *picked, *range(first + count, rank)]


def _recurrent(*output_names: str) -> Rule:
    """States have the batch last but one. Opaque scratch memory is as long as a whole number of samples."""

    def rule(call: Call) -> list[Labels]:
        batch_first = call.name.startswith("aten._cudnn") and call.attributes["batch_first"]
        names = [each.name for each in call.inputs] + [*output_names, *["weight"] * len(call.outputs)]

        def labels(name: str, operand: Operand) -> Labels:
            if _PARAMETER.match(name) or name == "dropout_state":
                return _fixed(operand)
            in_front = len(operand.shape) == 1 or (batch_first and name.endswith(("input", "output")))
            return _only(0 if in_front else len(operand.shape) - 2, operand)

        return list(map(labels, names, call.inputs + call.outputs))

    return rule


def _cudnn_rnn_backward(call: Call) -> list[Labels]:
    states = [each.name for each in call.inputs if each.name in ("hx", "cx")]
    return _recurrent("input", *states)(call)


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "cat copy masked_fill repeat slice_backward where": _broadcast,
        "mm addmm _addmm_activation bmm baddbmm _int_mm _scaled_mm _grouped_mm": _product,
        "convolution_backward _prelu_kernel_backward": _with_parameter_outputs,
        "embedding_dense_backward bincount histc": lambda call: _alike(call, data_outputs=0),
        "constant_pad_nd": _pad,
        "new_zeros new_ones new_full": _unrelated,
        "gather index_select": _by_index(""),
        "scatter scatter_add scatter_reduce index_add index_copy index_fill": _by_index("src", "source"),
        "index _unsafe_index": _index,
        "index_put _index_put_impl _unsafe_index_put": _index_put,
        "_cudnn_rnn mkldnn_rnn_layer": _recurrent("output", "hy", "cy", "reserve"),
        "_cudnn_rnn_backward": _cudnn_rnn_backward,
        "mkldnn_rnn_layer_backward": _recurrent("input", *["weight"] * 4, "hx", "cx"),
    }.items()
    for name in names.split()
}
