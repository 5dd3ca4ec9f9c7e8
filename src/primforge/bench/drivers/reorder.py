"""`--reorder`: a change of type, layout or engine."""

from __future__ import annotations

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Case, Meaningless, Operand
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options, values
from primforge.bench.syntax.options import Option

_flag = values.one_of("the flag", ("s8s8_comp", "zp_comp", "none"))


def _compensations(text: str) -> None:
    """oneDNN appends sums for its 8-bit kernels to the result. Ours need none."""
    for term in text.split("+") if text else ():
        name, mask = values.fields(term, "FLAG:MASK")
        _flag(name)
        values.natural(mask or "0")


def _build(problem: Problem) -> Case:
    route, hidden = problem["cross-engine"], problem["runtime-dim-mask"]
    if route != "none" and problem.settings.engine == "cpu":
        raise Meaningless(f"--cross-engine={route}, but the engine is the CPU")
    src_strides, dst_strides = problem.strides(2)
    fill = fills.varied(max(8, fills.resolution(problem["ddt"])))
    src = Operand(
        problem.shape,
        problem["sdt"],
        problem["stag"],
        src_strides,
        fill,
        hidden,
        on_host=route == "cpu2gpu",
    )
    dst = Operand(
        problem.shape, problem["ddt"], problem["dtag"], dst_strides, on_host=route == "gpu2cpu"
    )
    return Case(pf.Reorder, reference.reorder, {"src": src}, dst)


DRIVER = Driver(
    "reorder",
    (
        options.dtype("sdt"),
        options.dtype("ddt"),
        options.tag("stag", "abx"),
        options.tag("dtag", "abx"),
        options.STRIDES,
        Option("oflag", _compensations),
        Option("cross-engine", values.one_of("the route", ("none", "cpu2gpu", "gpu2cpu")), "none"),
        Option("runtime-dim-mask", values.natural, "0"),
    ),
    values.shapes("2x16x3x4"),
    _build,
    "sdt ddt stag dtag flags",
)
