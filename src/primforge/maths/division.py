"""Quotients and remainders that are defined for every pair of operands, and so never trap."""

from __future__ import annotations

import math

from primforge.core.dtypes import F32, F64
from primforge.ir.expr import Expr, floor, where
from primforge.maths.trigonometry import leading_half, with_sign_of

_STEPS = 12
"""Each takes 25 bits off a quotient, and one of two f32 has at most 277."""


def truncate(x: Expr) -> Expr:
    return with_sign_of(floor(abs(x)), x)


def _harmless(divisor: Expr) -> Expr:
    """Processors trap on a divisor of 0, and on the lowest integer over -1."""
    traps = (divisor == 0) | (divisor == -1) if divisor.dtype.lowest else divisor == 0
    return where(traps, 1, divisor)


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Of integers, rounded toward zero. A divisor of 0 gives 0."""
    result = where(divisor == 0, 0, dividend // _harmless(divisor))
    return where(divisor == -1, -dividend, result) if divisor.dtype.lowest else result


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    """It has the dividend's sign, as C's has. An f64 quotient beyond 2^300 gives NaN."""
    if not dividend.dtype.is_float:
        return dividend % _harmless(divisor)
    rest, step = abs(dividend).cast(F64), abs(divisor).cast(F64)
    high = step if divisor.dtype is F32 else leading_half(step)
    for _ in range(_STEPS):
        times = leading_half(truncate(rest / step))
        rest = rest - times * high - times * (step - high)
    rest = where(abs(rest) < step, where(rest < 0, rest + step, rest), math.nan)
    is_smaller = abs(dividend) < abs(divisor)
    return where(is_smaller, dividend, with_sign_of(rest.cast(dividend.dtype), dividend))


def modulo(dividend: Expr, divisor: Expr) -> Expr:
    """It has the divisor's sign, as Python's has."""
    rest = remainder(dividend, divisor)
    moved = where((rest != 0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)
    return with_sign_of(moved, divisor) if rest.dtype.is_float else moved
