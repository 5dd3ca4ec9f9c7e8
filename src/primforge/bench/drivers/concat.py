"""`--concat`: tensors joined along an axis."""

from __future__ import annotations

import math

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Operand, widened
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options, values


def _build(problem: Problem) -> Case:
    shapes, axis = widened(problem.descriptor.shapes), problem["axis"]
    types, tags = (problem.each(name, len(shapes)) for name in ("sdt", "stag"))
    strides, fill = problem.strides(len(shapes) + 1), fills.varied(32)
    inputs = {
        f"src{number}": Operand(shape, types[number], tags[number], strides[number], fill)
        for number, shape in enumerate(shapes)
    }
    joined = tuple(
        sum(sizes) if axis in (number, number - len(shapes[0])) else sizes[0]
        for number, sizes in enumerate(zip(*shapes, strict=True))
    )
    dtype = options.result_type(problem["ddt"], problem["dtag"], types[0])
    dst = Operand(joined, dtype, problem["dtag"], strides[-1])
    return Case(pf.Concat, reference.concat, inputs, dst, {"axis": axis})


DRIVER = Driver(
    "concat",
    (
        options.dtypes("sdt"),
        options.DEDUCED_TYPE,
        options.tags("stag", "abx"),
        options.tag("dtag", "undef"),
        options.STRIDES,
        options.AXIS,
    ),
    values.shapes("2x3x4:2x5x4", 1, math.inf),
    _build,
    "sdt ddt stag dtag axis",
)
