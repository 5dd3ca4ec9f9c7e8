"""The nine reductions, over any axes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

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
from tests.support.strategies import INTEGERS, SIZES, cases, large_shapes, reductions, thinned


@cases(40, reductions(["f32"], odds=0))
def test_f32_in_any_layout(call):
    check(call)


@cases(45, reductions(odds=3))
def test_types_and_attributes(call):
    check(call)


@cases(20, reductions(INTEGERS, odds=0, fills=["bits"], algorithms=["sum", "max", "min"]))
def test_integers_are_exact(call):
    check(call)


@cases(15, reductions(["f32", "f32", "f64", "f16"], odds=0, fills=["special"]))
def test_infinities_and_nans(call):
    check(call)


@cases(14, reductions(["f32"] * 4 + ["s8", "bf16", "f64"], shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


def test_every_set_of_axes(configuration):
    src = Operand((5, 18, 3, 35))
    for count in range(5):
        for axes in thinned(itertools.combinations(range(4), count)):
            check(Call("reduction", {"src": src, "algorithm": "sum", "axes": axes}, configuration))


def test_a_split_sum_counts_each_element_once(configuration):
    for shape, axes in [((1_000_003,), 0), ((300_001, 3), 0), ((3, 300_001), 1), ((4099, 70), 0)]:
        arguments = {"src": Operand(shape), "algorithm": "sum", "axes": axes}
        check(
            Call("reduction", arguments | {"post_ops": [reference.Eltwise("abs")]}, configuration)
        )


@pytest.mark.parametrize("odd_one", [-1, np.nan])
def test_one_element_decides_a_maximum_wherever_it_lies(configuration, odd_one):
    for size in SIZES:
        src = np.where(np.eye(size, dtype=bool), np.float32(odd_one), np.float32(-5))
        for axis in (0, 1):
            assert_same(pf.reduction(src, "max", axis), np.full(size, odd_one, np.float32))


@pytest.mark.parametrize("dtype", ["f32", "s8"])
@pytest.mark.parametrize("algorithm", thinned(reference.REDUCTIONS))
def test_a_reduction_of_nothing_is_its_identity(algorithm, dtype):
    src = sample((3, 0), dtype)
    assert_matches(pf.reduction(src, algorithm, 1), reference.reduction(src, algorithm, 1))


@pytest.mark.parametrize(
    ("dtype", "limits"), [("s4", [7, -8]), ("u4", [15, 0]), ("s8", [127, -128])]
)
@pytest.mark.parametrize("zero_point", [None, 3])
def test_an_extreme_of_nothing_is_the_limit_of_the_sources_type(dtype, limits, zero_point):
    src, keywords = sample((0,), dtype), {"dtype": "s32", "src_zero_point": zero_point}
    assert [pf.reduction(src, each, **keywords) for each in ("min", "max")] == limits


@pytest.mark.parametrize(
    ("shape", "axes"), [((2_000_000, 3), 0), ((200_000, 40), 0), ((1500, 3, 1500), (0, 2))]
)
def test_sums_along_outer_axes_are_as_accurate_as_pairwise_ones(configuration, shape, axes):
    src = np.full(shape, 0.1, np.float32)
    assert_allclose(pf.reduction(src, "mean", axes), np.float32(0.1), 2e-6)


def test_short_floats_accumulate_in_f32():
    assert pf.reduction(np.ones(5000, np.float16), "sum") == 5000


def test_a_full_reduction_is_an_array_of_no_axes():
    total = pf.reduction(sample((3, 4)), "sum")
    assert isinstance(total, np.ndarray)
    assert total.shape == ()


def test_out_may_be_part_of_the_source():
    src = sample((300, 70))
    wanted = src.sum(0)
    assert_same(pf.reduction(src, "sum", 0, out=src[5]), wanted)
