"""The primitives that take any number of sources."""

import numpy as np
import pytest

import primforge as pf
from tests.support.compare import (
    Blocked,
    Call,
    Operand,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.strategies import INTEGERS, cases, concats, large_shapes, sums


@cases(35, concats(odds=4))
def test_concat(call):
    check(call)


@cases(30, sums(odds=4))
def test_sum(call):
    check(call)


@cases(12, concats(INTEGERS, odds=0, fills=["bits"]) | sums(INTEGERS, odds=0, fills=["bits"]))
def test_integers_are_exact(call):
    check(call)


@cases(6, concats(["f32", "u4"], shapes=large_shapes) | sums(["f32"], shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


@pytest.mark.parametrize("dtype", ["f32", "s4"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sources_may_meet_inside_a_block_or_a_byte(dtype, axis):
    shapes = [(size, 5) if axis == 0 else (5, size) for size in (3, 0, 7, 1)]
    out = Operand((11, 5) if axis == 0 else (5, 11), dtype, placement=Blocked((0, 1), ((1, 8),)))
    srcs = [Operand(shape, dtype) for shape in shapes]
    check(Call("concat", {"srcs": srcs, "axis": axis, "out": out}))


def test_hundreds_of_sources():
    srcs = [sample((3, 5), seed=seed) for seed in range(200)]
    assert_same(pf.concat(srcs, 1), np.hstack(srcs))
    assert_same(pf.sum(srcs), np.sum(srcs, axis=0))


def test_a_sum_may_be_written_over_any_of_its_terms():
    for target in range(3):
        srcs = [sample((9, 37), seed=seed) for seed in range(3)]
        wanted = srcs[0] + 2 * srcs[1] - srcs[2]
        assert_same(pf.sum(srcs, [1, 2, -1], out=srcs[target]), wanted)


def test_concat_may_swap_the_halves_of_out():
    out = sample((10, 37))
    wanted = np.roll(out, 5, axis=0)
    assert_same(pf.concat([out[5:], out[:5]], 0, out=out), wanted)


def test_a_sum_is_as_wide_as_its_widest_integer():
    assert_same(pf.sum([np.int8([1]), np.int64([2**40])]), np.int64([2**40 + 1]))
