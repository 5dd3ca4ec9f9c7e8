"""benchdnn's other drivers. Their lists are read and counted, and each problem is unimplemented."""

from __future__ import annotations

import primforge as pf
from primforge.bench.cases import Case
from primforge.bench.problems import Driver, Problem
from primforge.bench.syntax import options
from primforge.bench.syntax.values import Descriptor

_NAMES = ("brgemm", "graph", "zeropad")


def _build(problem: Problem) -> Case:
    raise pf.Unsupported(f"the driver --{problem.driver.name} is not implemented")


DRIVERS = [
    Driver(
        name,
        (options.direction("FWD_D"),),
        lambda text: Descriptor(()),
        _build,
        takes_any_option=True,
    )
    for name in _NAMES
]
