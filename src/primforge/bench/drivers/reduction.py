"""`--reduction`: over the axes that the result has with size 1."""

from __future__ import annotations

import math

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Meaningless, Operand, widened
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option
from primforge.core.dtypes import DTYPES


def _fill(problem: Problem, length: int) -> fills.Fill:
    algorithm, room = problem["alg"], fills.resolution(problem["ddt"])
    if algorithm == "mul":
        return fills.factors(length)
    if algorithm in ("max", "min") or (algorithm.startswith("norm") and problem["p"] == math.inf):
        return fills.varied(min(room, 32))
    if algorithm == "mean":
        return fills.steps(32)
    cancelling = algorithm == "sum" and fills.has_sign(DTYPES[problem["sdt"]])
    return fills.steps(4, density=fills.density_for(length, 3, room, cancelling=cancelling))


def _build(problem: Problem) -> Case:
    source, result = widened(problem.descriptor.shapes)
    axes = [axis for axis, size in enumerate(source) if result[axis] != size]
    if any(result[axis] != 1 for axis in axes):
        raise pf.InvalidArgument(
            f"src is {source} and dst is {result}: each size of dst must be that of src, or 1."
        )
    parameters = {"algorithm": problem["alg"], "axes": axes, "keepdims": True}
    if problem["alg"].startswith("norm"):
        if problem["p"] <= 0:
            raise Meaningless("a norm needs p above 0")
        parameters |= {"p": problem["p"], "eps": problem["eps"]}
    strides, fill = problem.strides(2), _fill(problem, math.prod(source[axis] for axis in axes))
    src = Operand(source, problem["sdt"], problem["stag"], strides[0], fill)
    dst = Operand(result, problem["ddt"], problem["dtag"], strides[1])
    return Case(pf.Reduction, reference.reduction, {"src": src}, dst, parameters)


_SPELLINGS = {f"reduction_{name}": name for name in reference.REDUCTIONS}

DRIVER = Driver(
    "reduction",
    (
        options.dtype("sdt"),
        options.dtype("ddt"),
        options.tag("stag", "abx"),
        options.tag("dtag", "any"),
        options.STRIDES,
        Option("alg", values.one_of("the algorithm", reference.REDUCTIONS, _SPELLINGS), "sum"),
        Option("p", values.real, "1"),
        Option("eps", values.real, "0"),
    ),
    values.shapes("8x7x6:1x7x1", 2, 2),
    _build,
    "sdt ddt stag dtag alg",
)
