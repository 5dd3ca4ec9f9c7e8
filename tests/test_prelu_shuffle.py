"""PReLU and the shuffle of channels."""

import numpy as np

import primforge as pf
from tests.support.compare import assert_same, check, sample
from tests.support.strategies import cases
from tests.support.vision_strategies import prelus, shuffles


@cases(8, prelus(["f32"], odds=0, fills=["normal", "special"]))
def test_prelu_of_f32_in_any_layout(call):
    check(call)


@cases(12, prelus(odds=3))
def test_prelu_with_types_and_attributes(call):
    check(call)


def test_prelu_of_integers_is_exact():
    assert_same(
        pf.prelu(np.int64([2**62 + 1, -(2**60) - 1]), 3), np.int64([2**62 + 1, -3 * 2**60 - 3])
    )


@cases(10, shuffles(["f32"], odds=0))
def test_shuffle_of_f32_in_any_layout(call):
    check(call)


@cases(12, shuffles(odds=3))
def test_shuffle_with_types_and_attributes(call):
    check(call)


def test_shuffle_deals_the_groups_out_in_turn():
    assert pf.shuffle(np.arange(6), 2, axis=0).tolist() == [0, 3, 1, 4, 2, 5]


def test_a_shuffle_in_place_is_undone_by_the_other_factor():
    src = sample((2, 24, 5, 7), "s64", "bits")
    shuffled = pf.shuffle(src, 3)
    assert_same(pf.shuffle(shuffled, 8, out=shuffled), src)
