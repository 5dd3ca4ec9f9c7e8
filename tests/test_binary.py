"""Element-wise operations on two tensors, either of which may broadcast."""

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from tests.support.compare import assert_matches, assert_same, check, check_on_any_threads, sample
from tests.support.strategies import INTEGERS, binaries, cases, large_shapes, thinned

EDGES = np.float32([-np.inf, -2, -0.0, 0, 1e-40, 2, 3e38, np.inf, np.nan])


@cases(25, binaries(["f32"], odds=0))
def test_f32_in_any_layout(call):
    check(call)


@cases(45, binaries(odds=4))
def test_types_and_attributes(call):
    check(call)


@cases(40, binaries(INTEGERS, odds=0, fills=["bits"]))
def test_integers_are_exact(call):
    check(call)


@cases(4, binaries(["f32", "s8"], shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


@pytest.mark.parametrize("algorithm", thinned(reference.BINARY))
def test_every_pair_of_special_values(algorithm):
    expected = reference.binary(EDGES[:, None], EDGES, algorithm)
    assert_matches(pf.binary(EDGES[:, None], EDGES, algorithm), expected)


def test_select_ignores_what_it_does_not_choose():
    chosen, src = sample((5, 37), "boolean"), sample((5, 37))
    left, right = np.where(chosen, src, np.nan), np.where(chosen, np.nan, src)
    assert_same(pf.binary(left, right, "select", condition=chosen), src)


def test_signed_and_unsigned_compare_by_value():
    signed, unsigned = np.int64([-1, 2**63 - 1, 2**53 + 1]), np.uint64([2**64 - 1, 2**63, 2**53])
    assert pf.binary(signed, unsigned, "lt").tolist() == [1, 1, 0]
    assert pf.binary(signed, unsigned, "eq").tolist() == [0, 0, 0]


def test_unsigned_differences_stop_at_zero():
    for dtype in (np.uint8, np.uint32, np.uint64):
        assert pf.binary(dtype([3, 9]), dtype([5, 5]), "sub").tolist() == [0, 4]


def test_integer_division_rounds_to_even_and_survives_zero():
    got = pf.binary(
        np.int32([5, 7, -5, 1, -1, 0, -(2**31)]), np.int32([2, 2, 2, 0, 0, 0, -1]), "div"
    )
    assert got.tolist() == [2, 4, -2, 2**31 - 1, -(2**31), 0, 2**31 - 1]


def test_a_python_number_takes_the_precision_of_the_work():
    assert_same(pf.binary(np.float32([1, 2]), 0.1, "mul"), np.float32([0.1, 0.2]))
    assert_same(pf.binary(np.float64([1, 2]), 0.1, "mul"), np.float64([0.1, 0.2]))
    assert_same(pf.binary(np.int8([1, 127]), 1, "add"), np.int8([2, 127]))
    assert_same(pf.binary(np.int8([1, 127]), 0.5, "add"), np.float32([1.5, 127.5]))


def test_out_may_hold_the_operand_that_is_broadcast():
    src = sample((40, 70))
    wanted = src - src[:1]
    assert_same(pf.binary(src, src[:1], "sub", out=src), wanted)
