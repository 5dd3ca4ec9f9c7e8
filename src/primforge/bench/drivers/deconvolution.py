"""`--deconv`: the transpose of a convolution. It has one algorithm, whichever `--alg` permits."""

from __future__ import annotations

import primforge as pf
from primforge.bench import reference
from primforge.bench.cases import Case
from primforge.bench.drivers import convolutions, products
from primforge.bench.problems import Driver, Problem
from primforge.bench.reference import backward


def _build(problem: Problem) -> Case:
    case = convolutions.case_of(problem, pf.Deconvolution, reference.deconvolution)
    return products.differentiated(problem, case, pf.DeconvolutionBackward, backward.deconvolution)


DRIVER = Driver(
    "deconv",
    convolutions.OPTIONS,
    convolutions.reader(is_transposed=True),
    _build,
    convolutions.CSV_FIELDS,
    features=("backward",),
)
