"""`--deconv`: the transpose of a convolution. It has one algorithm, whichever `--alg` permits."""

from __future__ import annotations

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Case
from primforge.bench.drivers import convolutions
from primforge.bench.problems import Driver, Problem


def _build(problem: Problem) -> Case:
    return convolutions.case_of(problem, pf.Deconvolution, reference.deconvolution)


DRIVER = Driver(
    "deconv",
    convolutions.OPTIONS,
    convolutions.reader(is_transposed=True),
    _build,
    convolutions.CSV_FIELDS,
)
