"""`--binary`: one function of each pair of elements."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Operand, broadcast, widened
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import attributes, options, values
from primforge.bench.syntax.options import Option


def _build(problem: Problem) -> Case:
    algorithm, shapes = problem["alg"], widened(problem.descriptor.shapes)
    shape = broadcast(*shapes)
    # A third shape, type, tag or set of strides is that of select's condition.
    types, tags = (
        problem.each(name, 3 if len(problem[name]) == 3 else 2) for name in ("sdt", "stag")
    )
    *strides, dst_strides = problem.strides(4 if len(problem["strides"]) == 4 else 3)
    left, right = fills.steps(12, 0.25), fills.nonzero(4)
    if algorithm in ("ge", "gt", "le", "lt", "eq", "ne"):
        # Each value on the right needs ties, and greater and lesser ones, even if it is alone.
        left, right = fills.steps(3), fills.nonzero(2)
    inputs = {
        "src": Operand(shapes[0], types[0], tags[0], strides[0], left),
        "src1": Operand(shapes[1], types[1], tags[1], strides[1], right),
    }
    if algorithm == "select":
        inputs["condition"] = Operand(
            (*shapes, shape)[2],
            (*types, "s8")[2],
            (*tags, tags[0])[2],
            (*strides, None)[2],
            fills.flags,
        )
    elif len(shapes) == 3:
        raise pf.InvalidArgument(f"{algorithm} has two sources: only select takes a third shape.")
    dst = Operand(shape, problem["ddt"], problem["dtag"], dst_strides)
    return Case(pf.Binary, reference.binary, inputs, dst, {"algorithm": algorithm})


_algorithm = values.one_of(
    "the algorithm", attributes.BINARY_ALGORITHMS, attributes.BINARY_SPELLINGS
)

DRIVER = Driver(
    "binary",
    (
        options.dtypes("sdt", "f32:f32"),
        options.dtype("ddt"),
        options.tags("stag", "abx:any"),
        options.tag("dtag", "any"),
        options.STRIDES,
        Option("alg", _algorithm, "ADD"),
        options.INPLACE,
    ),
    values.shapes("8x7x6:1x7x1", 2, 3),
    _build,
    "sdt ddt stag dtag alg",
)
