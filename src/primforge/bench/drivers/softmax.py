"""`--softmax`, and its logarithm."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option

_ALGORITHMS = {
    "softmax_accurate": "SOFTMAX",
    "softmax_log": "LOGSOFTMAX",
    "softmax_accurate_inf_as_zero": "SOFTMAX_INF_AS_ZERO",
}


def _build(problem: Problem) -> Case:
    strides, axis, algorithm = problem.strides(2), problem["axis"], problem["alg"]
    masks_rows = algorithm == "SOFTMAX_INF_AS_ZERO"
    fill = fills.steps(4, 1 / 8)
    if masks_rows and axis < len(problem.shape):
        fill = fills.masked_out(fill, problem.shape[axis])
    src = Operand(problem.shape, problem["sdt"], problem["stag"], strides[0], fill)
    dst = Operand(problem.shape, problem["ddt"], problem["dtag"], strides[1])
    parameters = {"axis": axis, "log": algorithm == "LOGSOFTMAX", "inf_as_zero": masks_rows}
    return Case(pf.Softmax, reference.softmax, {"src": src}, dst, parameters, scales_result=True)


DRIVER = Driver(
    "softmax",
    (
        options.direction("FWD_D"),
        options.dtype("sdt"),
        options.dtype("ddt"),
        options.tag("stag", "abx"),
        options.tag("dtag", "any"),
        options.STRIDES,
        Option("alg", values.one_of("the algorithm", _ALGORITHMS.values(), _ALGORITHMS), "SOFTMAX"),
        options.AXIS,
        options.MINIBATCH,
        options.INPLACE,
    ),
    values.shapes("2x16x3x4"),
    _build,
    "dir sdt ddt stag dtag alg axis",
)
