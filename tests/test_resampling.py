"""Nearest and linear resampling, under each convention for coordinates."""

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from tests.support.compare import (
    Call,
    Operand,
    assert_matches,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.layers import LAYOUTS
from tests.support.strategies import cases, thinned
from tests.support.vision_strategies import resamplings

ALGORITHMS = ["nearest", "linear"]


@cases(15, resamplings(["f32"], odds=0, fills=["normal", "normal", "special"]))
def test_f32_in_any_layout(call):
    check(call)


@cases(15, resamplings(odds=3))
def test_types_and_attributes(call):
    check(call)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("layout", thinned(LAYOUTS))
def test_bits_do_not_depend_on_threads(algorithm, layout):
    src = Operand((2, 19, 31, 37), fill="normal", placement=LAYOUTS[layout](4))
    arguments = {"src": src, "algorithm": algorithm, "sizes": (62, 50)}
    check_on_any_threads(Call("resampling", arguments))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("coordinates", reference.COORDINATES)
def test_positions_are_not_rounded(algorithm, coordinates):
    """Ties fall at the small sizes, and f32 could not tell the positions of the large apart."""
    for old, new in [(2, 41), (14, 46), (26, 22), (3, 5), (7, 1), (1, 7), (70_001, 50_021)]:
        src = sample((1, 1, old), fill="normal")
        expected = reference.resampling(src, algorithm, new, coordinates=coordinates)
        assert_matches(pf.resampling(src, algorithm, new, coordinates=coordinates), expected)


def test_a_nan_of_no_weight_goes_nowhere():
    src = np.float32([[[0, 4, np.nan, 8, np.inf]]])
    got = pf.resampling(src, "linear", 9, coordinates="align_corners")
    assert_same(got, np.float32([[[0, 2, 4, np.nan, np.nan, np.nan, 8, np.inf, np.inf]]]))
    assert_same(pf.resampling(src, "linear", 5), src)


def test_nearest_copies_all_64_bits():
    src = sample((1, 3, 4, 5), "u64", "bits")
    assert_same(pf.resampling(src, "nearest", (8, 10)), src.repeat(2, 2).repeat(2, 3))
