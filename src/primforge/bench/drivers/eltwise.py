"""`--eltwise`: one function of each element."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Meaningless, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import attributes, options, values
from primforge.bench.syntax.options import Option


def _parameters(problem: Problem) -> dict[str, object]:
    """As in oneDNN, one that the algorithm does not use is ignored."""
    algorithm, used = problem["alg"], attributes.parameter_count(problem["alg"])
    if algorithm.startswith("clip") and problem["alpha"] > problem["beta"]:
        raise Meaningless("the lower bound alpha is above the upper bound beta")
    if algorithm == "soft_relu" and not problem["alpha"]:
        raise Meaningless("soft_relu divides by alpha, which is 0")
    return {"algorithm": algorithm, **{name: problem[name] for name in ("alpha", "beta")[:used]}}


def _build(problem: Problem) -> Case:
    types, tags, strides = problem.each("dt", 2), problem.each("tag", 2), problem.strides(2)
    is_partial = problem["alg"] in ("log", "sqrt") or (
        problem["alg"] == "pow" and problem["beta"] % 1
    )
    fill = fills.positive if is_partial else fills.steps(8, 1 / 32)
    src = Operand(problem.shape, types[0], tags[0], strides[0], fill)
    dst = Operand(problem.shape, types[1], tags[1], strides[1])
    return Case(pf.Eltwise, reference.eltwise, {"src": src}, dst, _parameters(problem))


_algorithm = values.one_of("the algorithm", reference.ACTIVATIONS, attributes.ELTWISE_SPELLINGS)

DRIVER = Driver(
    "eltwise",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx"),
        options.STRIDES,
        Option("alg", _algorithm, "relu"),
        Option("alpha", values.real, "0"),
        Option("beta", values.real, "0"),
        options.MINIBATCH,
        options.INPLACE,
    ),
    values.shapes("2x16x3x4"),
    _build,
    "dir dt tag alg",
)
