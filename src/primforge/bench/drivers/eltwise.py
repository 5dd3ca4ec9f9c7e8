"""`--eltwise`: one function of each element."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Meaningless, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import attributes, options, values
from primforge.bench.syntax.options import Option

_FROM_RESULT = "_dst"


def _parameters(problem: Problem) -> dict[str, object]:
    """As in oneDNN, one that the algorithm does not use is ignored."""
    algorithm = problem["alg"].removesuffix(_FROM_RESULT)
    used = attributes.parameter_count(algorithm)
    if problem.is_backward and problem["alg"] in ("relu_dst", "elu_dst") and problem["alpha"] < 0:
        raise Meaningless("with alpha below 0 the result does not tell the source's sign")
    if algorithm.startswith("clip") and problem["alpha"] > problem["beta"]:
        raise Meaningless("the lower bound alpha is above the upper bound beta")
    if algorithm == "soft_relu" and not problem["alpha"]:
        raise Meaningless("soft_relu divides by alpha, which is 0")
    return {"algorithm": algorithm, **{name: problem[name] for name in ("alpha", "beta")[:used]}}


def _build(problem: Problem) -> Case:
    types, tags, strides = problem.each("dt", 2), problem.each("tag", 2), problem.strides(2)
    is_partial = problem["alg"] in ("log", "sqrt", "sqrt_dst") or (
        problem["alg"] == "pow" and problem["beta"] % 1
    )
    fill = fills.positive if is_partial else fills.steps(8, 1 / 32)
    if problem.is_backward and not is_partial:
        fill = fills.with_whole_numbers(fill)
    src = Operand(problem.shape, types[0], tags[0], strides[0], fill)
    dst = Operand(problem.shape, types[1], tags[1], strides[1])
    reuses = ("dst",) if problem["alg"].endswith(_FROM_RESULT) else ()
    return Case(
        pf.Eltwise,
        reference.eltwise,
        {"src": src},
        dst,
        _parameters(problem),
        backward=Backward(pf.EltwiseBackward, backward.eltwise, reuses, needs_source=not reuses),
    )


_SPELLINGS = {
    spelling: name + _FROM_RESULT * (_FROM_RESULT in spelling)
    for spelling, name in attributes.ELTWISE_SPELLINGS.items()
}
_algorithm = values.one_of("the algorithm", reference.ACTIVATIONS, _SPELLINGS)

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
    features=("backward",),
)
