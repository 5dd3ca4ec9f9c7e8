"""Softmax and its logarithm, along any axis."""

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
from tests.support.strategies import SIZES, cases, large_shapes, softmaxes, thinned


@cases(15, softmaxes(["f32"], odds=0, fills=["normal", "special"]))
def test_f32_in_any_layout(call):
    check(call)


@cases(25, softmaxes(odds=3))
def test_types_and_attributes(call):
    check(call)


@cases(6, softmaxes(["f32"], odds=0, shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


@pytest.mark.parametrize("axis", [0, 1])
def test_every_length_of_tail(configuration, axis):
    for size in thinned([*SIZES, 1025]):
        arguments = {"src": Operand((11, size), fill="normal"), "out": Operand((11, size))}
        check(Call("softmax", arguments | {"axis": axis}, configuration))


@pytest.mark.parametrize("inf_as_zero", [False, True])
@pytest.mark.parametrize("log", [False, True])
def test_rows_that_are_masked_or_huge(log, inf_as_zero):
    src = sample((7, 70), "f32", "normal")
    src[0], src[1, :69], src[2, 69], src[3, 5] = -np.inf, -np.inf, np.inf, np.nan
    src[4], src[5, 64] = np.finfo(np.float32).min, 3e38
    keywords = {"log": log, "inf_as_zero": inf_as_zero}
    assert_matches(pf.softmax(src, **keywords), reference.softmax(src, **keywords))


def test_a_negative_scale_applies_before_the_maximum_is_found():
    src = 100 * sample((3, 40))
    assert_matches(pf.softmax(src, src_scale=-2.0), reference.softmax(src, src_scale=-2.0))


@pytest.mark.parametrize("axis", [0, 1])
def test_in_place(axis):
    src = sample((37, 131), "f32", "normal")
    wanted = pf.softmax(src, axis)
    assert_same(pf.softmax(src, axis, out=src), wanted)
