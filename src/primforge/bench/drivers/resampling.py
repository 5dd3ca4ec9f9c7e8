"""`--resampling`: an image at another size."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.syntax import named_sizes, options, values
from primforge.bench.syntax.named_sizes import Entries
from primforge.bench.syntax.options import Option
from primforge.bench.syntax.values import Descriptor

_SPELLINGS = {f"resampling_{name}": name for name in ("nearest", "linear")}


def _describe(entries: Entries) -> Descriptor:
    if not (axes := named_sizes.spatial_axes(entries, "io")):
        raise pf.InvalidArgument("it needs a spatial axis.")
    head = entries["mb"], entries["ic"]
    return Descriptor(tuple((*head, *(axis[letter] for axis in axes)) for letter in "io"))


def _build(problem: Problem) -> Case:
    tags, strides = problem.each("tag", 2), problem.strides(2)
    # Neighbours far apart, so that a wrong weight shows even in an integer result.
    fill = fills.steps(min(100, *(fills.resolution(problem[each]) for each in ("sdt", "ddt"))))
    src = Operand(problem.shape, problem["sdt"], tags[0], strides[0], fill)
    dst = Operand(problem.result_shape, problem["ddt"], tags[1], strides[1])
    parameters = {"algorithm": problem["alg"], "sizes": dst.shape[2:]}
    return Case(
        pf.Resampling,
        reference.resampling,
        {"src": src},
        dst,
        parameters,
        backward=Backward(pf.ResamplingBackward, backward.resampling, unread=("src",)),
    )


DRIVER = Driver(
    "resampling",
    (
        options.direction("FWD_D"),
        options.dtype("sdt"),
        options.dtype("ddt"),
        options.tags("tag", "abx"),
        options.STRIDES,
        Option("alg", values.one_of("the algorithm", _SPELLINGS.values(), _SPELLINGS), "nearest"),
        options.MINIBATCH,
    ),
    named_sizes.reader("mb2ic16ih9oh18", _describe, per_axis="io"),
    _build,
    "dir sdt ddt tag alg",
    features=("backward",),
)
