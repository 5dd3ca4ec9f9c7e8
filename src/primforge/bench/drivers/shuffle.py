"""`--shuffle`: the elements along an axis, dealt out from groups."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option


def _groups(problem: Problem) -> int:
    """oneDNN is told the size of a group, and we how many there are."""
    shape, axis, size = problem.shape, problem["axis"], problem["group"]
    length = shape[axis] if -len(shape) <= axis < len(shape) else 0  # The primitive refuses it.
    if length % size:
        raise pf.InvalidArgument(
            f"--group is {size}: it must divide the size of axis {axis}, which is {length}."
        )
    return int(max(1, length // size))


def _build(problem: Problem) -> Case:
    types, tags, strides = problem.each("dt", 2), problem.each("tag", 2), problem.strides(2)
    fill = fills.steps(min(2**14, *map(fills.resolution, types)))
    src = Operand(problem.shape, types[0], tags[0], strides[0], fill)
    dst = Operand(problem.shape, types[1], tags[1], strides[1])
    parameters = {"groups": _groups(problem), "axis": problem["axis"]}
    return Case(
        pf.Shuffle,
        reference.shuffle,
        {"src": src},
        dst,
        parameters,
        backward=Backward(pf.ShuffleBackward, backward.shuffle, unread=("src",), fill=fill),
    )


DRIVER = Driver(
    "shuffle",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx"),
        options.STRIDES,
        Option("group", values.positive, "1"),
        options.AXIS,
    ),
    values.shapes("2x16x3x4"),
    _build,
    "dir dt tag group axis",
    features=("backward",),
)
