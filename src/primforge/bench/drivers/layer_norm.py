"""`--lnorm`: layer and RMS normalization."""

from __future__ import annotations

from collections.abc import Mapping

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Backward, Case, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option


def _build(problem: Problem) -> Case:
    shape, flags, strides = problem.shape, problem["flags"], problem.strides(2)
    types = problem.each("dt", 2)
    tags = (*problem["tag"], "any") if len(problem["tag"]) == 1 else problem.each("tag", 2)
    rms = "M" in flags
    inputs = {"src": Operand(shape, types[0], tags[0], strides[0], fills.steps(8, 0.25, centre=1))}
    for flag, name, fill in (("C", "scale", fills.nonzero(4)), ("H", "shift", fills.SMALL)):
        if flag in flags:
            inputs[name] = Operand(shape[-1:], problem["ss_dt"], fill=fill)
    real = "f64" if types[0] == "f64" else "f32"
    statistics = {
        name: Operand(shape[:-1], real, problem["stat_tag"], fill=fill)
        for name, fill in (("mean", fills.steps(2, 0.25)), ("variance", fills.powers))[rms:]
    }
    if "G" in flags:
        inputs |= statistics

    def expected_statistics(given: Mapping[str, Array]) -> dict[str, reference.Expected]:
        src = reference.reorder(
            given["src"], src_zero_point=given.get("src_zero_point"), dtype=real
        )
        found = reference.layer_norm_statistics(src.values, rms=rms)
        return dict(zip(("mean", "variance"), found, strict=True))

    return Case(
        pf.LayerNorm,
        reference.layer_norm,
        inputs,
        Operand(shape, types[1], tags[1], strides[1]),
        {"eps": problem["eps"], "rms": rms},
        masks={("binary", "per_oc"): 1 << len(shape) - 1},
        scales_result=True,
        saved=statistics if problem["dir"] != "FWD_I" and "G" not in flags else {},
        saved_reference=expected_statistics,
        backward=Backward(
            pf.LayerNormBackward, backward.layer_norm, tuple(statistics), unread=("shift",)
        ),
    )


DRIVER = Driver(
    "lnorm",
    (
        options.direction("FWD_D"),
        options.dtypes("dt"),
        options.tags("tag", "abx:any"),
        options.STRIDES,
        options.tag("stat_tag", "any"),
        options.dtype("ss_dt"),
        options.flags("GCHM"),
        Option("eps", values.real, "0.0625"),
        options.INPLACE,
    ),
    values.shapes("128x1x1024"),
    _build,
    "dir dt tag stat_tag flags eps",
    features=("backward",),
)
