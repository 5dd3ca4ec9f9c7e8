"""Branches, loops, sequences and optionals. The walk decides them, so none reaches the graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from primforge.core.errors import InvalidArgument, Unsupported
from primforge.onnx.model import Body
from primforge.onnx.operators.axes import one_axis
from primforge.onnx.operators.shapes import concat, pieces, stacked, unstacked
from primforge.onnx.table import operator
from primforge.onnx.tensors import element_type
from primforge.onnx.walk import Tensor, Walk

_MOST_TURNS = 1024
_UNROLLED = f"Unrolled, for up to {_MOST_TURNS:,} turns."


def _check_turns(count: int) -> None:
    if count > _MOST_TURNS:
        raise Unsupported(
            f"loops are unrolled, and this one turns more than {_MOST_TURNS:,} times. Export its "
            "body as a model, and run that in a loop."
        )


def _collected(walk: Walk, body: Body, output: int, parts: Sequence[Tensor], axis: int) -> Tensor:
    if parts:
        return stacked(walk, parts, axis)
    assert body.source is not None
    declared = body.source.output[output].type.tensor_type
    shape = [size.dim_value for size in declared.shape.dim]
    shape.insert(one_axis(axis, len(shape) + 1), 0)
    return np.empty(shape, element_type(declared.elem_type).numpy)


@operator("If", limits="What a condition needs of the feeds is computed twice.")
def branch(walk: Walk, condition: Tensor, *, then_branch: Body, else_branch: Body) -> Any:
    return tuple(walk.body(then_branch if walk.integer(condition) else else_branch, []))


@operator("Loop", limits=_UNROLLED)
def loop(walk: Walk, count: Tensor, condition: Tensor = None, *state: Any, body: Body) -> Any:
    going, carried, turns = np.array(True) if condition is None else condition, len(state), []
    for turn in itertools.count() if count is None else range(walk.integer(count)):
        if condition is not None and not walk.integer(going):
            break
        _check_turns(turn + 1)
        going, *results = walk.body(body, [np.array(turn, np.int64), going, *state])
        state = tuple(results[:carried])
        turns.append(results)
    scanned = range(carried, len(body.outputs) - 1)
    return *state, *(_collected(walk, body, at + 1, [it[at] for it in turns], 0) for at in scanned)


@operator("Scan", since=9, limits=_UNROLLED)
def scan(
    walk: Walk,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    carried = len(inputs) - num_scan_inputs
    state, sources, turns, outputs = inputs[:carried], [], [], []
    for at, x in enumerate(inputs[carried:]):
        axis = one_axis(scan_input_axes[at] if scan_input_axes else 0, len(x.shape))
        _check_turns(x.shape[axis])
        step = -1 if scan_input_directions and scan_input_directions[at] else 1
        sources.append(unstacked(walk, x, axis)[::step])
    for elements in zip(*sources, strict=True):
        turns.append(walk.body(body, [*state, *elements]))
        state = tuple(turns[-1][:carried])
    for at in range(len(body.outputs) - carried):
        step = -1 if scan_output_directions and scan_output_directions[at] else 1
        parts = [each[carried + at] for each in turns[::step]]
        axis = scan_output_axes[at] if scan_output_axes else 0
        outputs.append(_collected(walk, body, carried + at, parts, axis))
    return *state, *outputs


def _place(walk: Walk, position: Tensor, sequence: list[Tensor], spare: int = 0) -> int:
    index, count = walk.integer(position), len(sequence)
    if not -count <= index < count + spare:
        raise InvalidArgument(
            f"the index {index} is out of range for a sequence of {count}. Check the inputs that "
            "it comes from."
        )
    return index + count * (index < 0)


@operator("SequenceEmpty", "SequenceConstruct")
def sequence_of(walk: Walk, *parts: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(parts)


@operator("SequenceLength")
def sequence_length(walk: Walk, sequence: list[Tensor]) -> Tensor:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def sequence_at(walk: Walk, sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_place(walk, position, sequence)]


@operator("SequenceInsert")
def sequence_insert(
    walk: Walk, sequence: list[Tensor], x: Tensor, position: Tensor = None
) -> list[Tensor]:
    at = len(sequence) if position is None else _place(walk, position, sequence, spare=1)
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase")
def sequence_erase(walk: Walk, sequence: list[Tensor], position: Tensor = None) -> list[Tensor]:
    at = _place(walk, -1 if position is None else position, sequence)
    return sequence[:at] + sequence[at + 1 :]


@operator("ConcatFromSequence")
def concat_sequence(walk: Walk, sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return stacked(walk, sequence, axis) if new_axis else concat(walk, *sequence, axis=axis)


@operator("SplitToSequence")
def split_to_sequence(
    walk: Walk, x: Tensor, split: Tensor = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    axis = one_axis(axis, len(x.shape))
    if split is None and not keepdims:
        return unstacked(walk, x, axis)
    if split is not None and split.shape:
        return pieces(walk, x, axis, walk.integers(split))
    size, most = x.shape[axis], 1 if split is None else walk.integer(split)
    return pieces(walk, x, axis, [min(most, size - first) for first in range(0, size, most)])


@operator("Optional")
def optional(walk: Walk, x: Any = None, *, type: object = None) -> Any:
    return x


@operator("OptionalHasElement")
def has_element(walk: Walk, x: Any = None) -> Tensor:
    return np.array(x is not None)


@operator("OptionalGetElement")
def get_element(walk: Walk, x: Any) -> Any:
    if x is None:
        raise InvalidArgument("the optional is empty. Feed a value for it.")
    return x
