"""`--sum`: a weighted sum of tensors, as many as `--sdt` has types."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option


def _build(problem: Problem) -> Case:
    count = len(problem["sdt"])
    tags, strides = problem.each("stag", count), problem.strides(count + 1)
    inputs = {
        f"src{number}": Operand(
            problem.shape, dtype, tags[number], strides[number], fills.steps(16)
        )
        for number, dtype in enumerate(problem["sdt"])
    }
    scales = list(problem.each("scales", count))
    dtype = options.result_type(problem["ddt"], problem["dtag"], problem["sdt"][0])
    dst = Operand(problem.shape, dtype, problem["dtag"], strides[-1])
    return Case(
        pf.Sum, reference.sum, inputs, dst, {} if set(scales) == {1} else {"scales": scales}
    )


DRIVER = Driver(
    "sum",
    (
        options.dtypes("sdt", "f32:f32"),
        options.DEDUCED_TYPE,
        options.tags("stag", "abx"),
        options.tag("dtag", "undef"),
        options.STRIDES,
        Option("scales", values.several(values.real), "1"),
        options.INPLACE,
    ),
    values.shapes("2x16x3x4"),
    _build,
    "sdt ddt stag dtag",
)
