"""Elementary functions of f32 and f64 expressions, without branches or tables.

Each reduces its argument to a short interval and evaluates a polynomial there, so one definition
serves both types. Their accuracy does not depend on `multiply_add` being fused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from primforge.core.dtypes import F32, F64, S32, DType, signed
from primforge.ir.expr import (
    Expr,
    Operand,
    constant,
    floor,
    greater,
    lesser,
    lift,
    multiply_add,
    sqrt,
    where,
)
from primforge.maths import coefficients
from primforge.maths.conversions import exponent_bias

Scalar: TypeAlias = Callable[[float, DType], Expr]
"""Makes a run-time argument of a kernel from its value and type."""

LOG_TWO = math.log(2)
# log(2) in two parts, the first so short that its product with any exponent is exact.
_LOG_TWO_PARTS = {
    F32: (2839 / 4096, LOG_TWO - 2839 / 4096),
    F64: (1488522235 / 2**31, 4.236521365809284e-10),
}


def is_nan(x: Expr) -> Expr:
    return x != x


def maximum(first: Operand, second: Operand) -> Expr:
    """The greater of the two, or NaN if either is."""
    return _keeping_nan(greater, first, second)


def minimum(first: Operand, second: Operand) -> Expr:
    """The lesser of the two, or NaN if either is."""
    return _keeping_nan(lesser, first, second)


def _keeping_nan(choose: Callable[[Operand, Operand], Expr], one: Operand, other: Operand) -> Expr:
    chosen = choose(one, other)
    if not chosen.dtype.is_float:
        return chosen
    first, second = lift(one, chosen.dtype), lift(other, chosen.dtype)
    if second.is_constant:
        first, second = second, first
    return where(is_nan(first), first, choose(first, second))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """`x` held between two numbers. A NaN passes through."""
    return lesser(high, greater(low, x))


def polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    """Horner's rule. The lowest power's coefficient comes first."""
    total = constant(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        total = multiply_add(total, x, term)
    return total


def _bits(x: Expr) -> Expr:
    return x.bitcast(signed(x.dtype.bits))


def _nearest_whole(first: Expr, second: Operand, offset: int = 0) -> tuple[Expr, Expr]:
    """The whole number n nearest to a product, and the bits of 2^(n + offset).

    The addend has no fraction bits, so the sum is rounded and ends in the biased exponent.
    One step below the normal exponents the power is 0, and one step above them it is infinite.
    """
    dtype = first.dtype
    shifter = (3 << dtype.mantissa_bits - 1) + exponent_bias(dtype) + offset
    shifted = multiply_add(first, second, shifter)
    return shifted - shifter, _bits(shifted) << dtype.mantissa_bits


def _reduce(x: Expr, offset: int = 0, sign: int = 1) -> tuple[Expr, Expr]:
    """r and 2^(n + offset), where sign * x = n log(2) + sign * r."""
    whole, scale = _nearest_whole(x, sign / LOG_TWO, offset)
    for part in _LOG_TWO_PARTS[x.dtype]:
        x = multiply_add(whole, -sign * part, x)
    return x, scale.bitcast(x.dtype)


def exp_factors(x: Expr, offset: int = 0, sign: int = 1) -> tuple[Expr, Expr]:
    """A number near 1 and a power of two, whose product is exp(sign * x) * 2^offset.

    The caller keeps the power's exponent within one step of the normal ones: see `exp_limits`.
    """
    reduced, scale = _reduce(x, offset, sign)
    terms = [term * sign**degree for degree, term in enumerate([1, *coefficients.EXP[x.dtype]])]
    return polynomial(reduced, terms), scale


def exp2_factors(first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """As `exp_factors`, for 2^(first * second). Cheaper, but the product may be rounded."""
    whole, scale = _nearest_whole(first, second)
    reduced = multiply_add(first, second, -whole)
    return polynomial(reduced, [1, *coefficients.EXP2[first.dtype]]), scale.bitcast(first.dtype)


def exp_limits(dtype: DType) -> tuple[float, float]:
    """The arguments at which the power of two from `exp_factors` is 0, and infinite."""
    return -exponent_bias(dtype) * LOG_TWO, (exponent_bias(dtype) + 1) * LOG_TWO


def exp_nonpositive(x: Expr) -> Expr:
    """exp(x) for x <= 0, -inf or NaN. A result below the smallest normal number may be 0."""
    near_one, scale = exp_factors(greater(exp_limits(x.dtype)[0], x))
    return near_one * scale


def exp(x: Expr) -> Expr:
    return _exp_of_sum(x, None)


def _exp_of_sum(x: Expr, correction: Expr | None) -> Expr:
    """exp(x + correction). Scaling in two steps reaches the subnormals and the largest numbers."""
    dtype = x.dtype
    low, high = exp_limits(dtype)
    # At the lower limit both scales are 0, so masks of -inf never take a slow underflow.
    clamped = clamp(x, 2 * low, high + 1)
    shifter = (3 << dtype.mantissa_bits - 1) + 2 * exponent_bias(dtype)
    shifted = multiply_add(clamped, 1 / LOG_TWO, shifter)
    head, rest = _LOG_TWO_PARTS[dtype]
    reduced = multiply_add(shifter - shifted, rest, multiply_add(shifter - shifted, head, clamped))
    if correction is not None:
        reduced += where(clamped == x, correction, 0)
    half = _bits(shifted) >> 1 << dtype.mantissa_bits
    other_half = (_bits(shifted) << dtype.mantissa_bits) - half
    near_one = polynomial(reduced, [1, 1, *coefficients.EXPM1[dtype]])
    return near_one * half.bitcast(dtype) * other_half.bitcast(dtype)


def _expm1_unclamped(x: Expr) -> Expr:
    reduced, scale = _reduce(x)
    series = polynomial(reduced, coefficients.EXPM1[x.dtype])
    return multiply_add(scale, multiply_add(reduced * reduced, series, reduced), scale - 1)


def expm1_nonpositive(x: Expr) -> Expr:
    """exp(x) - 1 for x <= 0, -inf or NaN."""
    return _expm1_unclamped(greater(exp_limits(x.dtype)[0], x))


def expm1(x: Expr) -> Expr:
    """exp(x) - 1, accurate near 0."""
    low, high = exp_limits(x.dtype)
    # Just below overflow the scale alone is infinite, so take out a factor; the 1 is long lost.
    is_large = x > high - 1
    result = _expm1_unclamped(clamp(where(is_large, x - 2, x), low, high - 1))
    return where(x == 0, x, where(is_large, result * math.exp(2), result))


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x))."""
    low, high = exp_limits(x.dtype)
    # Scaling both sides of the fraction down delays overflow until the result is below subnormal.
    offset = -x.dtype.mantissa_bits - 3
    near_one, scale = exp_factors(clamp(x, offset * LOG_TWO - high, -low / 2), offset, sign=-1)
    return 2.0**offset / multiply_add(near_one, scale, 2.0**offset)


def tanh(x: Expr) -> Expr:
    """By the addition theorem, from x = n log(2) / 2 + r: the first term's tanh is rational."""
    limit = (x.dtype.mantissa_bits + 4) * LOG_TWO / 2
    clamped = clamp(x, -limit, limit)
    whole, scale_bits = _nearest_whole(clamped, 2 / LOG_TWO)
    # One part of log(2) is enough, as tanh flattens faster than this error grows.
    reduced = multiply_add(whole, -LOG_TWO / 2, clamped)
    small = reduced * polynomial(reduced * reduced, [1, *coefficients.TANH[x.dtype]])
    scale = scale_bits.bitcast(x.dtype)
    # Negating costs nothing inside a fused operation, and keeps the sign of a zero.
    above, below = scale + 1, -(1 - scale)
    return multiply_add(above, small, below) / multiply_add(below, small, above)


def _split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """n and f such that x = 2^n (1 + f), with 1 + f between sqrt(1 / 2) and sqrt(2), for x > 0."""
    dtype = x.dtype
    is_subnormal = x < 2.0 ** (1 - exponent_bias(dtype))
    bits = _bits(where(is_subnormal, x * 2.0**dtype.mantissa_bits, x))
    root_half = round((exponent_bias(dtype) - 2 + math.sqrt(2)) * 2**dtype.mantissa_bits)
    exponent = bits - root_half >> dtype.mantissa_bits
    fraction = (bits - (exponent << dtype.mantissa_bits)).bitcast(dtype) - 1
    whole = exponent.cast(S32).cast(dtype)
    return where(is_subnormal, whole - dtype.mantissa_bits, whole), fraction


def _log1p_series(x: Expr, terms: Sequence[float]) -> Expr:
    """2 atanh(s) for s = x / (2 + x), with 2 s written as x - s x so that its rounding is small."""
    ratio = x / (x + 2)
    square = ratio * ratio
    return multiply_add(ratio, multiply_add(square, polynomial(square, terms), -x), x)


def _with_log_specials(x: Expr, logarithm: Expr) -> Expr:
    not_positive = where(x == 0, constant(-math.inf, x.dtype), math.nan)
    return where(x > 0, where(x < math.inf, logarithm, x), not_positive)


def _log_plus(x: Expr, correction: Expr | None) -> Expr:
    exponent, fraction = _split_exponent(x)
    head, rest = _LOG_TWO_PARTS[x.dtype]
    small = _log1p_series(fraction, coefficients.LOG[x.dtype])
    small += exponent * rest if correction is None else multiply_add(exponent, rest, correction)
    return _with_log_specials(x, multiply_add(exponent, head, small))


def log(x: Expr) -> Expr:
    return _log_plus(x, None)


def log1p(x: Expr) -> Expr:
    """log(1 + x), accurate near 0."""
    total = x + 1
    return where(total == 1, x, _log_plus(total, (x - (total - 1)) / total))


def log1p_of_fraction(x: Expr) -> Expr:
    """log(1 + x) for 0 <= x <= 1 or NaN."""
    return _log1p_series(x, coefficients.LOG_TO_TWO[x.dtype])


def normal_tail_factors(x: Expr) -> tuple[Expr, Expr, Expr]:
    """For x >= 0: x held below where the tail vanishes, and two factors of P(N(0, 1) > x).

    The second factor is a power of two. In f32 the relative error grows with x^2.
    """
    x, density, ratio, scale = normal_tail_parts(x)
    return x, density * ratio, scale


def normal_tail_parts(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """As `normal_tail_factors`, with the first factor in two. The outer two make exp(-x^2 / 2)."""
    x = lesser(math.sqrt(-2 * exp_limits(x.dtype)[0]), x)
    if x.dtype is F32:
        near_one, scale = exp2_factors(x, x * (-0.5 / LOG_TWO))
        terms = coefficients.NORMAL_TAIL_RATIO[F32]
        return x, near_one, polynomial(x, terms[:4]) / polynomial(x, [1, *terms[4:]]), scale
    # The head's square is exact, and the rest of x^2 is small enough for four terms of exp.
    head = _head(x)
    near_one, scale = exp_factors(head * head * -0.5)
    rest = polynomial((head - x) * (head + x) * 0.5, [1, 1, 0.5, 1 / 6])
    ratio = polynomial((x - 4) / (x + 4), coefficients.NORMAL_TAIL_SCALED[x.dtype]) / (x + 4)
    return x, near_one * rest, ratio, scale


def erf(x: Expr) -> Expr:
    near_zero = multiply_add(x, polynomial(x * x, coefficients.ERF[x.dtype]), x)
    _, tail, scale = normal_tail_factors(lesser(8, abs(x)) * math.sqrt(2))
    magnitude = multiply_add(tail * -2, scale, 1)
    return where(abs(x) < 1, near_zero, where(x < 0, -magnitude, magnitude))


def _head(x: Expr) -> Expr:
    """`x` with half of its significant bits cleared, so that the product of two is exact."""
    return (_bits(x) & -1 << (x.dtype.mantissa_bits + 2) // 2).bitcast(x.dtype)


class _Wide(NamedTuple):
    """A number as the sum of two floats, good to one and a half times the type's precision."""

    high: Expr
    low: Expr

    def times(self, other: _Wide) -> _Wide:
        # The high product is exact, so it does not matter whether a compiler fuses it with a sum.
        head, other_head = _head(self.high), _head(other.high)
        rest, other_rest = self.high - head + self.low, other.high - other_head + other.low
        return _Wide(head * other_head, multiply_add(head, other_rest, rest * other.rounded()))

    def plus(self, smaller: _Wide) -> _Wide:
        high = self.high + smaller.high
        return _Wide(high, self.high - high + smaller.high + (self.low + smaller.low))

    def rounded(self) -> Expr:
        return self.high + self.low

    def normalised(self) -> _Wide:
        return _Wide(self.rounded(), self.high - self.rounded() + self.low)


def _wide_log(x: Expr) -> _Wide:
    """log(x) for a finite x > 0, with the extra bits that multiplying by an exponent uses up."""
    exponent, fraction = _split_exponent(x)
    divisor = _head(fraction + 2)
    quotient = _head(fraction / (fraction + 2))
    remainder = fraction - quotient * divisor - quotient * (fraction - (divisor - 2))
    ratio = _Wide(quotient, remainder / (fraction + 2))
    square = ratio.times(ratio)
    terms = coefficients.LOG_EXTENDED[x.dtype]
    higher_terms = square.rounded() * polynomial(square.rounded(), terms)
    # The series' second coefficient needs two words too: 2 / 3 = 683 / 1024 - 1 / 3072.
    factor = _Wide(constant(683 / 1024, x.dtype), higher_terms - 1 / 3072).normalised()
    series = _Wide(ratio.high * 2, ratio.low * 2).plus(square.times(ratio).times(factor))
    head, rest = _LOG_TWO_PARTS[x.dtype]
    return _Wide(exponent * head, exponent * rest).plus(series).normalised()


def _square_root_power(x: Expr) -> Expr:
    return where(x == -math.inf, math.inf, abs(sqrt(x)))


_EASY_POWERS: dict[float, Callable[[Expr], Expr]] = {
    0: lambda x: constant(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
    0.5: _square_root_power,
    1.5: lambda x: _square_root_power(x) * abs(x),
    -0.5: lambda x: 1 / _square_root_power(x),
}
EASY_EXPONENTS = frozenset(_EASY_POWERS)
"""The exponents worth compiling in, as they take only a few operations."""


def power(x: Expr, exponent: Operand) -> Expr:
    """x^exponent, with the special values of C's `pow`."""
    y = lift(exponent, x.dtype)
    if y.is_constant and y.attribute in _EASY_POWERS:
        return _EASY_POWERS[y.attribute](x)
    # An exponent this large is even, and takes every base but 1 out of range.
    limit = 2.0 ** (x.dtype.mantissa_bits + 16)
    y, base = clamp(y, -limit, limit), abs(x)
    product = _wide_log(base).times(_Wide(y, constant(0, x.dtype))).normalised()
    is_ordinary = (base > 0) & (base < math.inf)
    extreme = y * where(base == 0, -math.inf, base)
    magnitude = _exp_of_sum(where(is_ordinary, product.high, extreme), product.low)
    is_whole = floor(y) == y
    is_odd = is_whole & (floor(y * 0.5) != y * 0.5)
    result = where(is_odd & (_bits(x) < 0), -magnitude, magnitude)
    result = where(is_ordinary & (x < 0) & ~is_whole, math.nan, result)
    return where((x == 1) | (y == 0), 1, result)


def power_by(x: Expr, exponent: float, scalar: Scalar) -> Expr:
    """x^exponent, for an exponent that is known when planning."""
    return power(x, (constant if exponent in EASY_EXPONENTS else scalar)(exponent, x.dtype))
