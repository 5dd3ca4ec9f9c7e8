"""`--lrn`: local response normalization."""

from __future__ import annotations

import math

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import named_sizes, options, values
from primforge.bench.syntax.options import Option

_DEFAULTS = {"ls": 5, "alpha": 2.0**-13, "beta": 0.75, "k": 1.0}


def _build(problem: Problem) -> Case:
    size, alpha, beta, k = (problem.descriptor.parameters[key] for key in _DEFAULTS)
    types, tags, strides = problem.each("dt", 2), problem.each("tag", 2), problem.strides(2)
    # Beside small values `k` is all of the divisor, and a wrong window would not show.
    reach = 2 * math.sqrt(abs(k / alpha)) if alpha and math.isfinite(k) else 0
    src = Operand(
        problem.shape, types[0], tags[0], strides[0], fills.steps(min(max(4, reach), 1000))
    )
    dst = Operand(problem.shape, types[1], tags[1], strides[1])
    parameters = {"size": size, "alpha": alpha, "beta": beta, "k": k}
    parameters["within_channel"] = problem["alg"] == "WITHIN"
    return Case(
        pf.Lrn,
        reference.lrn,
        {"src": src},
        dst,
        parameters,
        backward=Backward(pf.LrnBackward, backward.lrn),
    )


DRIVER = Driver(
    "lrn",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx"),
        options.STRIDES,
        Option("alg", values.one_of("the algorithm", ("ACROSS", "WITHIN")), "ACROSS"),
        options.MINIBATCH,
    ),
    named_sizes.reader("mb2ic16ih9ls5beta0.75", named_sizes.plain, optional=_DEFAULTS),
    _build,
    "dir dt tag alg",
    features=("backward",),
)
