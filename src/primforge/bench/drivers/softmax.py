"""`--softmax`, and its logarithm."""

from __future__ import annotations

import math

import numpy as np

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option
from primforge.core.dtypes import DTYPES, DType

_ALGORITHMS = {
    "softmax_accurate": "SOFTMAX",
    "softmax_log": "LOGSOFTMAX",
    "softmax_accurate_inf_as_zero": "SOFTMAX_INF_AS_ZERO",
}


def _logits(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    """So far from 0 that `exp` overflows or gives 0, unless the row's largest is taken off first.

    Below 0 they also show a padding's 0 that is taken for the largest. A type with too few digits
    to tell them apart there keeps them near 0.
    """
    distance = 1000 if dtype.bits >= 32 else 110 if fills.resolution(dtype.name) >= 127 else 0
    sign = generator.choice([-1, 1]) if fills.has_sign(dtype) else 1
    return fills.steps(4, 1 / 8, centre=sign * distance)(generator, count, dtype)


def _with_peaks(length: int) -> fills.Fill:
    """A few of a row outweigh the rest. Even shares of a long row would all be 0 in 8 bits."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        logits = _logits(generator, count, dtype)
        is_peak = generator.random(count) < 8 / length
        return np.where(is_peak, logits + math.ceil(math.log(length)), logits)

    return fill


def _build(problem: Problem) -> Case:
    strides, axis, algorithm = problem.strides(2), problem["axis"], problem["alg"]
    masks_rows = algorithm == "SOFTMAX_INF_AS_ZERO"
    length = problem.shape[axis] if -len(problem.shape) <= axis < len(problem.shape) else 1
    fill = _with_peaks(length) if length > 32 and DTYPES[problem["ddt"]].bits <= 8 else _logits
    if masks_rows:
        fill = fills.masked_out(fill, length)
    src = Operand(problem.shape, problem["sdt"], problem["stag"], strides[0], fill)
    dst = Operand(problem.shape, problem["ddt"], problem["dtag"], strides[1])
    parameters = {"axis": axis, "log": algorithm == "LOGSOFTMAX", "inf_as_zero": masks_rows}
    return Case(
        pf.Softmax,
        reference.softmax,
        {"src": src},
        dst,
        parameters,
        scales_result=True,
        backward=Backward(pf.SoftmaxBackward, backward.softmax, ("dst",), needs_source=False),
    )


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
    features=("backward",),
)
