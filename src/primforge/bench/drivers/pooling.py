"""`--pool`: the maximum or the average of each window."""

from __future__ import annotations

import numpy as np

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.estimate import Estimate
from primforge.bench.syntax import named_sizes, options, values
from primforge.bench.syntax.named_sizes import Entries
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Descriptor
from primforge.core.dtypes import DTYPES, F32

_ALGORITHMS = {"max": "max", "avg_np": "avg_exclude_padding", "avg_p": "avg_include_padding"}
_SPELLINGS = {head + ours: name for name, ours in _ALGORITHMS.items() for head in ("", "pooling_")}


def _describe(entries: Entries) -> Descriptor:
    axes, head = named_sizes.windows(entries), (entries["mb"], entries["ic"])
    source, result = (each.source for each in axes), (each.result for each in axes)
    kernel = {"kernel": tuple(each.kernel for each in axes)}
    parameters = kernel | named_sizes.window_parameters(axes)
    return Descriptor(((*head, *source), (*head, *result)), parameters=parameters)


def _fill(types: tuple[str, ...], is_maximum: bool) -> fills.Fill:
    """As many distinct values as both types hold: a tie would hide a tap that is lost.

    Most of a maximum's are below 0, which shows padding that is taken for a 0.
    """
    reach = int(min(1000, *map(fills.resolution, types)))
    if not all(fills.has_sign(DTYPES[each]) for each in types):
        return fills.between(0, reach)
    return fills.between(-reach, reach // 8 if is_maximum else reach)


def _anything(operand: Operand) -> reference.Expected:
    """How a workspace numbers the maxima is our own affair: the backward pass checks it."""
    unknown = Estimate(np.zeros(operand.shape), np.full(operand.shape, np.inf), F32)
    return reference.Expected(unknown, DTYPES[operand.dtype])


def _build(problem: Problem) -> Case:
    types = problem.each("cfg" if problem["cfg"] else "dt", 2)
    tags, strides = problem.each("tag", 2), problem.strides(2)
    fill = _fill(types, problem["alg"] == "max")
    src = Operand(problem.shape, types[0], tags[0], strides[0], fill)
    dst = Operand(problem.result_shape, types[1], tags[1], strides[1])
    parameters = {"algorithm": _ALGORITHMS[problem["alg"]], **problem.descriptor.parameters}
    saved = {}
    if problem["dir"] != "FWD_I" and problem["alg"] == "max":
        # A batch of no fixed size spares the planning.
        forward = pf.Pooling(pf.Desc((None, *src.shape[1:]), src.dtype), **parameters, save=True)
        saved["workspace"] = Operand(dst.shape, forward.desc("workspace").dtype, dst.tag)
    return Case(
        pf.Pooling,
        reference.pooling,
        {"src": src},
        dst,
        parameters,
        saved=saved,
        saved_reference=lambda inputs: {name: _anything(each) for name, each in saved.items()},
        backward=Backward(pf.PoolingBackward, backward.pooling, tuple(saved), unread=("src",)),
    )


DRIVER = Driver(
    "pool",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.CONFIGURATION,
        options.tags("tag", "abx"),
        options.STRIDES,
        Option("alg", values.one_of("the algorithm", _ALGORITHMS, _SPELLINGS), "max"),
        options.MINIBATCH,
    ),
    named_sizes.reader("mb2ic16ih9kh3sh2", _describe, per_axis="ioksdp"),
    _build,
    "dir sdt tag alg",
    features=("backward",),
)
