"""Offsets and counts beyond 2^31 and 2^32, in memory that is mostly never touched."""

import math
import mmap
import os
import sys

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from tests.support.catalogue import PRIMITIVES, dice_for
from tests.support.compare import (
    assert_matches,
    assert_same,
    keywords_of,
    sample,
    substitute,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs unreserved memory")
_NO_RESERVE = 0x4000


def untouched(nbytes):
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def stretched(values, axis, sign):
    """The same values, with the ends of one axis more than 2^32 elements apart."""
    if values.ndim == 0 or values.size == 0 or values.shape[axis := axis % values.ndim] < 2:
        return values
    leap, size = (1 << 32) // (values.shape[axis] - 1) + values.size, values.itemsize
    strides = [size * math.prod(values.shape[each + 1 :]) for each in range(values.ndim)]
    strides[axis] = leap * size
    array = np.ndarray(
        values.shape, values.dtype, untouched(leap * size * values.shape[axis]), 0, strides
    )
    array = np.flip(array, axis) if sign < 0 else array
    array[...] = values
    return array


@pytest.mark.parametrize("name", PRIMITIVES)
def test_offsets_beyond_2_to_the_32(name, configuration):
    for dice in dice_for(name, configuration, 2, "huge "):
        call, values = PRIMITIVES[name].build(dice), {}
        arguments = {key: each for key, each in call.arguments.items() if key != "layout"}

        def drawn(name, operand, values=values):
            return values.setdefault(
                name, sample(operand.shape, operand.dtype, operand.fill, operand.seed)
            )

        def far_apart(name, operand, values=values):
            return stretched(values[name].copy(), operand.seed, -1 if operand.seed % 3 == 0 else 1)

        expected = getattr(reference, name)(**substitute(arguments, "", drawn))
        got = getattr(pf, name)(**keywords_of(substitute(arguments, "", far_apart)))
        assert_matches(np.asarray(got).copy(), expected)


def test_4_bit_elements_beyond_2_to_the_32():
    whole = pf.Tensor(pf.Desc((3, (1 << 31) + 1), "u4"), untouched(13 << 28))
    corner, values = whole.subtensor((3, 70), (0, (1 << 31) - 69)), sample((3, 70), "u4")
    pf.reorder(values, out=corner)
    assert_same(corner.numpy(), values)


def test_sums_of_more_than_2_to_the_32_terms():
    count = (1 << 32) + 5
    ones = np.broadcast_to(np.ones(1, np.uint8), count)
    assert pf.reduction(ones, "sum", dtype="s64") == count
    assert pf.matmul(ones, ones, dtype="s64") == count


@pytest.mark.skipif(not os.environ.get("PRIMFORGE_TEST_HUGE"), reason="it takes 9 GiB of memory")
def test_tensors_of_more_than_2_to_the_32_elements():
    rows, columns = (1 << 16) + 3, (1 << 16) + 1
    line = np.arange(rows).astype(np.uint8)
    huge = pf.matmul(line[:, None], np.ones((1, columns), np.uint8), dtype="u8")
    assert huge.size > 1 << 32
    assert_same(pf.reduction(huge, "sum", 1, dtype="s64"), line.astype(np.int64) * columns)
    pf.binary(huge, 1, "max", out=huge)
    turned = pf.reorder(huge, layout="ba")
    assert_same(pf.reduction(turned, "min", 1), np.maximum(line, 1))
    assert_same(turned[:, -1], np.maximum(line, 1))
