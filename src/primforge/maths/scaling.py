"""The scale and the zero point that make a group of numbers fill a type."""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.core.dtypes import E8M0, F32, DType, signed
from primforge.ir.expr import Expr, constant, greater, lesser, round_even, where
from primforge.ir.stage import Reduce, reduced
from primforge.maths.conversions import decode, encode, exponent_bias, largest_finite


class Fit(NamedTuple):
    reduces: tuple[Reduce, ...]
    """One pass over the group. The rest is in terms of its results."""
    scale: Expr
    zero_point: Expr | None


def _representable(value: Expr, dtype: DType) -> Expr:
    """Elements must be divided by the scale as it is stored, or they would not multiply back."""
    if dtype.bits >= F32.bits:
        return value.cast(F32).cast(value.dtype) if dtype is F32 else value
    return decode(encode(value, dtype, False), dtype, False).cast(value.dtype)


def _scale(extent: Expr, reach: float, dtype: DType, quotient: Expr) -> Expr:
    """With which `extent` comes to `reach`. `quotient` is theirs, if it must be found otherwise."""
    real = extent.dtype
    if dtype is E8M0:
        exponent = (1 << real.exponent_bits) - 1 << real.mantissa_bits
        power = (extent.bitcast(signed(real.bits)) & exponent).bitcast(real)
        scale, least = power * 2.0 ** (1 - math.frexp(reach)[1]), 2.0 ** -exponent_bias(dtype)
    else:
        # A scale that is subnormal in the work's type would make every use of it slow.
        least = 2.0 ** max(1 - exponent_bias(dtype) - dtype.mantissa_bits, 1 - exponent_bias(real))
        scale = where(extent == 0, 1, quotient)
    most = min(largest_finite(dtype), largest_finite(real))
    return _representable(
        where(extent == extent, lesser(greater(scale, least), most), extent), dtype
    )


def fit(value: Expr, dtype: DType, scale_type: DType, symmetric: bool, first_result: int) -> Fit:
    real = value.dtype
    if symmetric:
        # As integers, magnitudes keep their order and a NaN is the greatest: one instruction.
        word = signed(real.bits)
        peak = reduced(first_result, word)
        largest = Reduce("max", value.bitcast(word) & word.highest, peak)
        extent = greater(peak, 0).bitcast(real)
        middle = (dtype.highest + 1) // 2 if dtype.kind == "unsigned" else 0
        reach = largest_finite(dtype) if dtype.is_float else dtype.highest - middle
        scale = _scale(extent, reach, scale_type, extent / reach)
        return Fit((largest,), scale, constant(middle, real) if middle else None)
    least, most = reduced(first_result, real), reduced(first_result + 1, real)
    # Zero is always in the range, so that it is stored exactly.
    low, high, reach = lesser(0, least), greater(0, most), dtype.highest - dtype.lowest
    extent = high - low
    quotient = where(extent < math.inf, extent / reach, (high * 0.5 - low * 0.5) / (reach / 2))
    scale = _scale(extent, reach, scale_type, quotient)
    shift = round_even(dtype.lowest - low / scale)
    zero_point = where(scale == scale, lesser(shift, dtype.highest), 0)
    return Fit((Reduce("min", value, least), Reduce("max", value, most)), scale, zero_point)


def within(value: Expr, dtype: DType) -> Expr:
    """A scale that was rounded down carries the largest element too far, perhaps to infinity."""
    if dtype.specials != "ieee":
        return value
    return lesser(largest_finite(dtype), greater(-largest_finite(dtype), value))
