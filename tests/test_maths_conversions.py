"""Conversions against exact arithmetic, at every small code and every rounding boundary."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from primforge.core import dtypes
from primforge.core.dtypes import BOOLEAN, DTYPES, E8M0, F16, F32, F64, S4, U4
from primforge.maths.conversions import convert, decode, encode, storage_type, value_type
from tests.support.expressions import evaluate

NARROW_FLOATS = [row for row in DTYPES.values() if row.is_float and row.bits < 32]
INTEGERS = [row for row in DTYPES.values() if row.is_integer]
SOURCES = [F32, F64, *(row for row in INTEGERS if row.bits >= 8)]
# The baseline instruction set has no conversions of f16.
each_target = pytest.mark.parametrize("isa, converts_half", [(None, True), ("SSE41", False)])


def all_codes(dtype):
    return np.arange(1 << storage_type(dtype).bits).astype(storage_type(dtype).numpy)


def values_of(codes, dtype):
    with np.errstate(invalid="ignore"):
        return (codes & (1 << dtype.bits) - 1).view(dtype.numpy).astype(float)


def assert_same_floats(got, wanted):
    assert_array_equal(got, wanted)
    numbers = ~np.isnan(wanted)
    assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))


def around(points, source):
    """The values of `source` at and next to some numbers and their negatives, and its extremes."""
    if source.is_integer:
        wholes = {int(point) for point in points} | {0, source.highest}
        near = {sign * (at + step) for at in wholes for step in (-1, 0, 1) for sign in (1, -1)}
        fitting = [value for value in sorted(near) if source.lowest <= value <= source.highest]
        return np.array(fitting, source.numpy)
    info = np.finfo(source.numpy)
    with np.errstate(over="ignore"):
        at = np.array([*points, 0, info.smallest_subnormal, info.max, np.inf, np.nan], source.numpy)
        values = np.concatenate([at, np.nextafter(at, 0), np.nextafter(at, np.inf)])
    # NaNs whose payload would vanish in a shift, or carry into the sign.
    bits = dtypes.unsigned(source.bits).numpy
    infinity = np.array(np.inf, source.numpy).view(bits)
    nans = np.array([infinity + 1, (1 << source.bits - 1) - 1], bits).view(source.numpy)
    return np.concatenate([values, -values, nans, -nans])


@functools.cache
def ladder(dtype):
    """The magnitudes of `dtype` by code, with infinity as the next step, and their midpoints."""
    steps = values_of(all_codes(dtype)[: 1 << dtype.bits - dtype.has_sign], dtype)
    steps = steps[np.isfinite(steps)]
    if dtype.specials == "ieee":
        steps = np.append(steps, 2 * steps[-1] - steps[-2])
    return steps, (steps[1:] + steps[:-1]) / 2


def nearest_narrow_floats(x, dtype):
    midpoints = ladder(dtype)[1]
    is_nan, is_negative = x != x, np.signbit(x)
    with np.errstate(invalid="ignore"):
        # Python compares its integers with floats exactly.
        exact = x.astype(object if x.dtype.kind in "iu" else float)
        midpoints = midpoints.astype(exact.dtype)
        if dtype is E8M0:
            codes = np.searchsorted(midpoints, exact, "right")
        else:
            down, up = (np.searchsorted(midpoints, abs(exact), side) for side in ("left", "right"))
            codes = np.where(down % 2, up, down) | is_negative.astype(int) << dtype.bits - 1
    values = values_of(codes.astype(storage_type(dtype).numpy), dtype)
    return np.where(is_nan, 0 if dtype.specials == "none" else np.nan, values)


@each_target
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=repr)
def test_every_code_of_a_narrow_float_decodes(dtype, isa, converts_half):
    codes = all_codes(dtype)
    got = evaluate(lambda raw: decode(raw, dtype, converts_half), codes, isa=isa)
    assert got.dtype == value_type(dtype).numpy
    assert_same_floats(got, values_of(codes, dtype))


@pytest.mark.parametrize("dtype", [S4, U4, dtypes.unpacked(S4), BOOLEAN], ids=repr)
def test_every_byte_decodes_as_a_small_integer(dtype):
    codes = all_codes(dtype)
    got = evaluate(lambda raw: decode(raw, dtype, False), codes)
    assert got.dtype == value_type(dtype).numpy
    assert_array_equal(got, codes != 0 if dtype is BOOLEAN else values_of(codes, dtype))


@each_target
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=repr)
@pytest.mark.parametrize("source", SOURCES, ids=repr)
def test_narrow_floats_are_rounded_once(source, dtype, isa, converts_half):
    x, wanted = narrow_float_case(source, dtype)
    codes = evaluate(lambda value: encode(value, dtype, converts_half), x, isa=isa)
    assert codes.dtype == storage_type(dtype).numpy and codes.max() < 1 << dtype.bits
    assert_same_floats(values_of(codes, dtype), wanted)


@functools.cache
def narrow_float_case(source, dtype):
    if source.bits <= 16:
        x = all_codes(source).astype(source.numpy)
    else:
        x = around(np.concatenate(ladder(dtype)), source)
    return x, nearest_narrow_floats(x, dtype)


@pytest.mark.parametrize("dtype", [row for row in NARROW_FLOATS if row is not E8M0], ids=repr)
def test_the_reference_agrees_with_ml_dtypes_in_range(dtype):
    x, wanted = narrow_float_case(F32, dtype)
    largest = float((np.finfo if dtype is F16 else ml_dtypes.finfo)(dtype.numpy).max)
    in_range = abs(x) <= largest
    assert_same_floats(x[in_range].astype(dtype.numpy).astype(float), wanted[in_range])


def nearest_integer(value, dtype):
    return 0 if value != value else round(min(max(value, dtype.lowest), dtype.highest))


@pytest.mark.parametrize("isa", [None, "SSE41"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=repr)
@pytest.mark.parametrize("source", SOURCES, ids=repr)
def test_integers_round_to_even_and_saturate(source, dtype, isa):
    powers = [2**bits + step for bits in range(66) for step in (-1.5, -0.5, 0, 0.5)]
    x = around([*powers, *np.arange(0, 260, 0.5)], source)
    got = evaluate(lambda value: encode(value, dtype, False), x, isa=isa)
    wanted = [nearest_integer(value, dtype) for value in x.tolist()]
    assert got.dtype == storage_type(dtype).numpy
    assert got.tolist() == ([value & 15 for value in wanted] if dtype.bits == 4 else wanted)


def nearest_float(whole, dtype):
    dropped = max(abs(whole).bit_length() - dtype.mantissa_bits - 1, 0)
    kept, rest = divmod(whole, 1 << dropped)
    return math.ldexp(kept + (2 * rest + kept % 2 > 1 << dropped), dropped)


@pytest.mark.parametrize("isa", [None, "SSE41"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=repr)
@pytest.mark.parametrize("source", [row for row in INTEGERS if row.bits >= 32], ids=repr)
def test_wide_integers_are_rounded_once(source, dtype, isa):
    shifts = itertools.product((1, 3), range(64))
    x = around([(2 << dtype.mantissa_bits | odd) << shift for odd, shift in shifts], source)
    got = evaluate(lambda value: convert(value, dtype), x, isa=isa)
    assert got.tolist() == [nearest_float(value, dtype) for value in x.tolist()]


@pytest.mark.parametrize("source", SOURCES, ids=repr)
def test_whatever_is_not_zero_is_true(source):
    x = around([1, 256, 2**32], source)
    assert_array_equal(evaluate(lambda value: encode(value, BOOLEAN, False), x), x != 0)


@pytest.mark.parametrize("dtype", [row for row in DTYPES.values() if row is not E8M0], ids=repr)
def test_a_truth_value_is_stored_as_zero_or_one(dtype):
    x = np.float32([-1, 1])
    got = evaluate(lambda value: decode(encode(value > 0, dtype, False), dtype, False), x)
    assert got.tolist() == [0, 1]
