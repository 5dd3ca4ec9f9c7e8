"""Circular and hyperbolic functions, and their inverses, of f32 and f64 expressions."""

from __future__ import annotations

import math

from primforge.core.dtypes import F32, F64, U64, signed
from primforge.ir.expr import Expr, constant, floor, round_even, sqrt, where
from primforge.maths.elementary import LOG_TWO, exp, expm1, log, log1p, polynomial

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
"""The first 224 bits after the point."""
_PIECE = 26
_PIECES = [
    math.ldexp(_TWO_OVER_PI >> 224 - end & (1 << _PIECE) - 1, -end)
    for end in range(_PIECE, 224, _PIECE)
]
_LARGEST_ANGLE = 2.0**150
_SQUARE_SWAMPS_ONE = 2.0**28


def with_sign_of(magnitude: Expr, model: Expr) -> Expr:
    bits = signed(model.dtype.bits)
    return (abs(magnitude).bitcast(bits) | model.bitcast(bits) & bits.lowest).bitcast(model.dtype)


def leading_half(x: Expr) -> Expr:
    """The first 26 bits of an f64. The product of two such numbers is exact."""
    return (x.bitcast(U64) >> 27 << 27).bitcast(F64)


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number of right angles, modulo 4, and the angle that is left.

    Each product with a piece of 2 / pi is exact, so whole turns drop out without error.
    """
    wide = x.cast(F64)
    parts = [wide] if x.dtype is F32 else [leading_half(wide), wide - leading_half(wide)]
    whole = rest = constant(0, F64)
    for piece in _PIECES:
        for part in parts:
            product = part * piece
            rest += product - 4 * round_even(product * 0.25)
            whole, rest = whole + round_even(rest), rest - round_even(rest)
    # Past this, the pieces of 2 / pi run out. No f32 is so large.
    rest = where(abs(wide) < _LARGEST_ANGLE, rest, math.nan)
    angle = where(abs(x) < 0.75, x, (rest * (math.pi / 2)).cast(x.dtype))
    return (whole - 4 * floor(whole * 0.25)).cast(x.dtype), angle


def _sine_and_cosine(angle: Expr) -> tuple[Expr, Expr]:
    """By Taylor's series, for at most half a right angle."""
    count = 6 if angle.dtype is F32 else 9
    odd, even = (
        [(-1) ** power / math.factorial(2 * power + first) for power in range(count)]
        for first in (1, 0)
    )
    return angle * polynomial(angle * angle, odd), polynomial(angle * angle, even)


def sin(x: Expr) -> Expr:
    turns, angle = _quarter_turns(x)
    value = where((turns == 0) | (turns == 2), *_sine_and_cosine(angle))
    return where(turns >= 2, -value, value)


def cos(x: Expr) -> Expr:
    turns, angle = _quarter_turns(x)
    value = where((turns == 1) | (turns == 3), *_sine_and_cosine(angle))
    return where((turns == 1) | (turns == 2), -value, value)


def tan(x: Expr) -> Expr:
    turns, angle = _quarter_turns(x)
    sine, cosine = _sine_and_cosine(angle)
    return where((turns == 0) | (turns == 2), sine / cosine, -cosine / sine)


def atan(x: Expr) -> Expr:
    """Halving the angle twice makes Taylor's series short."""
    is_steep = abs(x) > 1
    slope = small = where(is_steep, 1 / abs(x), abs(x))
    for _ in range(2):
        small = small / (1 + sqrt(1 + small * small))
    terms = [(-1) ** power / (2 * power + 1) for power in range(6 if x.dtype is F32 else 12)]
    # Halving a subnormal number would lose its bits.
    angle = where(slope < 1e-9, slope, 4 * small * polynomial(small * small, terms))
    return with_sign_of(where(is_steep, math.pi / 2 - angle, angle), x)


def asin(x: Expr) -> Expr:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def _half_exp(x: Expr) -> Expr:
    """exp(x) / 2, which is finite a little further than exp(x) is."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    near = 0.5 * (grown + grown / (grown + 1))
    return with_sign_of(where(abs(x) > 20, _half_exp(abs(x)), near), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    near = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return with_sign_of(where(abs(x) > _SQUARE_SWAMPS_ONE, log(abs(x)) + LOG_TWO, near), x)


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return where(x > _SQUARE_SWAMPS_ONE, log(x) + LOG_TWO, near)


def atanh(x: Expr) -> Expr:
    return with_sign_of(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
