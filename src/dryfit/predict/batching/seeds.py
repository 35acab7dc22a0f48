"""Where following the batch starts: the tensors that the script hands to its model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dryfit.predict.batching.placement import Batch
from dryfit.predict.batching.uses import Uses
from dryfit.records.graph import TO_DEVICE, Graph, ModelInput, Operand, Span


class Given(NamedTuple):
    """An input of the model, where an op first reads it."""

    position: int
    span: Span
    buffer: int
    operand: Operand
    batch_axis: int


class Seed(NamedTuple):
    given: Given
    axis: int
    batch: Batch


def guesses(graph: Graph, uses: Uses) -> Iterator[list[Seed]]:
    """Ways to read the inputs, the likeliest first. Following a wrong one ends in a contradiction."""
    found = (_first_read(graph, uses, each) for each in dict.fromkeys(graph.model_inputs or _uploads(graph)))
    given = [each for each in found if each]
    tried: list[list[Seed]] = [[]]
    # Recurrent layers and nn.Transformer put time first unless told otherwise.
    for shift in (0, 1):
        for of_any_form in (True, False):
            if (seeds := list(_seeds(given, shift, of_any_form))) not in tried:
                tried.append(seeds)
                yield seeds


def _seeds(given: list[Given], shift: int, of_any_form: bool) -> Iterator[Seed]:
    """The first input in each span says how large its batch is. Others may be masks or positions of that size."""
    leads: dict[int, Given] = {}
    for each in given:
        lead = leads.setdefault(each.span.start, each)
        axis = each.batch_axis + shift
        samples, size = _size(lead, lead.batch_axis + shift), _size(each, axis)
        same_form = (len(each.operand.shape), each.operand.dtype) == (len(lead.operand.shape), lead.operand.dtype)
        if samples > 1 and (size % samples == 0 if same_form else of_any_form and size == samples):
            yield Seed(each, axis, Batch(samples, each.span.activity == "step"))


def _size(given: Given, axis: int) -> int:
    return given.operand.shape[axis] if axis < len(given.operand.shape) else 1


def _first_read(graph: Graph, uses: Uses, model_input: ModelInput) -> Given | None:
    """In a step if there is one, since a batch that stays on the device may serve a warm-up first."""
    positions = uses.of(model_input.buffer)
    spans = np.searchsorted([span.stop for span in graph.spans], positions, side="right").tolist()
    reads = (
        Given(position, graph.spans[span], buffer, operand, model_input.batch_axis)
        for position, span in zip(positions, spans, strict=True)
        for buffer, operand in zip(
            graph.ops[position].inputs, graph.calls[graph.ops[position].call].inputs, strict=True
        )
        if (buffer, operand.shape) == (model_input.buffer, model_input.shape)
    )
    return min(reads, key=lambda read: read.span.activity != "step", default=None)


def _uploads(graph: Graph) -> Iterator[ModelInput]:
    """A model on the CPU takes real tensors, which enter the graph only when an op needs them."""
    for op in graph.ops:
        call = graph.calls[op.call]
        if call.name == TO_DEVICE and graph.scopes[op.scope].role in ("forward", "evaluation"):
            yield ModelInput(op.outputs[0], call.outputs[0].shape, 0)
