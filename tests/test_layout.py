"""Layouts against a walk over every index."""

import itertools
import random

import numpy as np
import pytest

from primforge.core.layout import Arrangement, Dimension, Layout


def places(layout):
    total = np.array(layout.offset)
    for each in layout.dimensions:
        total = np.add.outer(total, np.int64([each.offset_of(i) for i in range(each.size)]))
    return total


@pytest.mark.parametrize("sign", [1, -1])
def test_reach_is_the_least_and_greatest_offset(sign):
    rng = random.Random(0)
    for _ in range(3000):
        blocks = tuple(
            (rng.randint(1, 4), sign * rng.randint(0, 30)) for _ in range(rng.randint(0, 3))
        )
        start = rng.randrange(Dimension(1, 0, blocks).block_size)
        size, padding = rng.randint(1, 70), rng.randint(0, 3)
        dimension = Dimension(size, sign * rng.randint(0, 30), blocks, start, padding)
        offsets = [dimension.offset_of(index) for index in range(size + padding)]
        assert dimension.reach() == (min(offsets), max(offsets)), dimension


def test_span_covers_strides_of_any_sign():
    for strides in itertools.product([-7, 0, 1, 5], repeat=3):
        layout = Layout.strided((2, 3, 4), strides, 11)
        assert layout.span() == (places(layout).min(), places(layout).max() + 1)
    assert Layout.row_major((2, 0)).span() == (0, 0)
    assert Layout((), 3).span() == (3, 4)


def test_blocks_lie_as_a_reshape_and_transpose_would_put_them():
    layout = Arrangement((0, 1), ((1, 2), (0, 3), (1, 4))).layout((5, 13))
    memory = np.arange(6 * 16).reshape(2, 2, 2, 3, 4)
    assert np.array_equal(places(layout), memory.transpose(0, 3, 1, 2, 4).reshape(6, 16)[:5, :13])
    assert layout.span() == (0, 96)


def test_a_subtensor_owns_padding_only_along_axes_that_it_takes_whole():
    layout = Arrangement((0, 1), ((0, 4), (1, 4))).layout((6, 7))
    part = layout.subtensor((3, 7), (3, 0))
    assert np.array_equal(places(part), places(layout)[3:])
    assert [each.padding for each in part.dimensions] == [0, 1]


def test_spread_broadcasts_and_makes_groups():
    layout = Arrangement((0, 1), ((1, 4),)).layout((3, 9)).subtensor((1, 3), (2, 3))
    want = np.broadcast_to(places(layout).repeat(2, axis=1), (2, 5, 6))
    assert np.array_equal(places(layout.spread((2, 5, 6))), want)
