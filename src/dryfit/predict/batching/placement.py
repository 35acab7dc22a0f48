"""Where the batch lies in a buffer, and on which axes of one call that puts it.

A buffer's marks are in bytes, not axes, so every view of it finds the batch from its own strides: transposed, sliced,
or folded together with heads or positions.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dryfit.predict.batching.axes import COUNTING, labels_of, short_name
from dryfit.records.graph import Call, Operand


class Batch(NamedTuple):
    samples: int
    in_step: bool
    """Otherwise it is evaluated."""
    in_chunks: bool = False
    """The model works through it a piece at a time. Either the pieces' size or their number follows the batch."""


class Mark(NamedTuple):
    batch: Batch
    extent_bytes: int
    """From the start of the first sample to the end of the last."""
    growing_bytes: int
    """How much of the buffer grows with the batch. Zero if batches are cut out of it, as from a dataset."""


class Run(NamedTuple):
    """One batch along an axis. The axis holds several if something is folded around the batch."""

    batch: Batch
    length: int


Marks = tuple[Mark, ...]
Runs = dict[int, Run]
"""By axis."""


class Placement(NamedTuple):
    runs: list[Runs]
    """For each input and then each output."""
    news: list[tuple[int, Mark]]
    """What the call shows of operands whose buffers did not say so."""
    lost: bool
    """The call does something to the batch that cannot be followed."""


def span_bytes(operand: Operand) -> int:
    return max(map(int.__mul__, operand.shape, operand.strides), default=1) * operand.element_bytes


def mark_of(operand: Operand, axis: int, run: Run) -> Mark:
    return Mark(run.batch, run.length * operand.strides[axis] * operand.element_bytes, span_bytes(operand))


def runs_in(operand: Operand, marks: Marks) -> Runs:
    runs = {}
    for axis, (size, stride) in enumerate(zip(operand.shape, operand.strides, strict=True)):
        for mark in marks if stride else ():
            length, rest = divmod(mark.extent_bytes, stride * operand.element_bytes)
            if length > 1 and not rest and (size % length == 0 if mark.growing_bytes else size == length):
                runs[axis] = Run(mark.batch, length)
    return runs


def _chunk_in(operand: Operand, marks: Marks) -> Runs:
    """Some of the rows of a batch that lies along the first axis."""
    if len(operand.shape) < 2 or operand.shape[0] < 2 or operand.strides[0] < max(*operand.strides, 1):
        return {}
    for mark in marks:
        if mark.growing_bytes and span_bytes(operand) < mark.extent_bytes:
            return {0: Run(mark.batch._replace(in_chunks=True), operand.shape[0])}
    return {}


def place(call: Call, marks: Sequence[Marks]) -> Placement:
    """``marks`` are those of each operand's buffer."""
    operands = call.inputs + call.outputs
    known = list(map(runs_in, operands, marks))
    if call.kind == "view" or not any(marks):
        return Placement(known, [], lost=False)
    for index, operand in enumerate(call.inputs):
        known[index] = known[index] or _chunk_in(operand, marks[index])
    runs = [dict(each) for each in known]
    passed_on = _spread(call, runs)
    if short_name(call) in COUNTING and any(known):
        _count(call, runs)
    news = [
        (index, mark_of(operand, axis, run))
        for index, operand in enumerate(operands)
        for axis, run in runs[index].items()
        if axis not in known[index] and operand.strides[axis]
    ]
    # A matrix may compare each sample with each other. More axes than that is attention along a sequence.
    attends = any(len(found) > 1 and len(operand.shape) > 2 for operand, found in zip(operands, runs, strict=True))
    return Placement(runs, news, not passed_on or attends or any(map(_is_part, call.inputs, marks, runs)))


def _spread(call: Call, runs: list[Runs]) -> bool:
    """Put each run on the axes that share its label. False if one is where it cannot be, or fits no result."""
    operands = call.inputs + call.outputs
    tied: dict[Hashable, list[tuple[int, int]]] = {}
    for index, labels in enumerate(labels_of(call)):
        for axis, (label, size) in enumerate(zip(labels, operands[index].shape, strict=False)):
            if size > 1:
                tied.setdefault(label, []).append((index, axis))
    sound = not any(axis in runs[index] for index, axis in tied.pop(None, ()))
    for members in tied.values():
        if run := next((runs[index][axis] for index, axis in members if axis in runs[index]), None):
            for index, axis in members:
                if fitted := _fitted(run, operands[index].shape[axis], joins=call.name == "aten.cat"):
                    runs[index].setdefault(axis, fitted)
            results = [axis in runs[index] for index, axis in members if index >= len(call.inputs)]
            sound &= any(results) or not results
    return sound


def _fitted(run: Run, size: int, joins: bool) -> Run | None:
    if run.batch.in_chunks and joins:
        return Run(run.batch._replace(in_chunks=size <= run.length), size)
    return None if size % run.length else run


def _count(call: Call, runs: list[Runs]) -> None:
    in_step = any(run.batch.in_step for found in runs for run in found.values())
    for index, result in enumerate(call.outputs, len(call.inputs)):
        if result.shape and result.shape[0] > 1:
            runs[index].setdefault(0, Run(Batch(result.shape[0], in_step), result.shape[0]))


def _is_part(operand: Operand, marks: Marks, runs: Runs) -> bool:
    """A model that picks out single samples would run other ops for another batch."""
    return not runs and "float" in operand.dtype and any(mark.growing_bytes for mark in marks)
