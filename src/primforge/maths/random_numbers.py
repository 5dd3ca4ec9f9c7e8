"""Dropout and stochastic rounding.

An element's random number is a function of the seed and of its index alone, so it is the same in
any layout, on any engine and with any number of threads. The function is SplitMix64, which takes
three multiplications where Philox takes twenty.
"""

from __future__ import annotations

from primforge.core.dtypes import F32, S32, U64, DType, unsigned
from primforge.ir.expr import Expr, floor, greater, lesser, where
from primforge.maths.conversions import exponent_bias

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_RANDOM_BITS = 24


def _mixed(word: Expr) -> Expr:
    """SplitMix64's finaliser without its last step, which leaves the leading bits as they are."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    return (word ^ word >> 27) * 0x94D049BB133111EB


def _random_bits(seed: Expr, number: Expr) -> Expr:
    """Seeds are mixed first: neighbouring ones must not give one stream with a shift."""
    state = _mixed(seed.cast(U64)) + _GOLDEN_RATIO
    return (_mixed(number.cast(U64) * _GOLDEN_RATIO + state) >> 64 - _RANDOM_BITS).cast(S32)


def _uniform(bits: Expr, dtype: DType) -> Expr:
    return bits.cast(dtype) * 2.0**-_RANDOM_BITS


def is_kept(index: Expr, probability: Expr, seed: Expr, offset: Expr) -> Expr:
    bits = _random_bits(seed, index.cast(U64) + offset.cast(U64))
    return _uniform(bits, probability.dtype) >= probability


def dropped_out(value: Expr, kept: Expr, probability: Expr) -> Expr:
    return where(kept, value * (1 / (1 - greater(probability, 0))), 0)


def rounded_at_random(value: Expr, dtype: DType, index: Expr, seed: Expr) -> Expr:
    """One of a float's two neighbours in `dtype`, with odds that leave its mean as it is."""
    real = value.dtype
    if dtype.kind == "boolean" or (dtype.is_float and dtype.bits >= real.bits):
        return value
    # Inverted, so that one seed may serve dropout too.
    bits, word = _random_bits(~seed.cast(U64), index), unsigned(real.bits)
    if dtype.is_float and dtype.exponent_bits == real.exponent_bits:
        assert real is F32
        lost = (1 << real.mantissa_bits - dtype.mantissa_bits) - 1
        chance = (bits >> _RANDOM_BITS - lost.bit_length()).cast(word)
        rounded = (value.bitcast(word) + (lost - chance) & ~lost).bitcast(real)
        return where(value == value, rounded, value)
    sign, size = value.bitcast(word) & 1 << real.bits - 1, abs(value)
    quantum = 1.0
    if dtype.is_float:
        # Beyond the clamp everything overflows, and the reciprocal of a quantum would underflow.
        least, most = 2.0 ** (1 - exponent_bias(dtype)), 2.0 ** (exponent_bias(dtype) + 2)
        exponent = lesser(greater(size, least), most).bitcast(word) >> real.mantissa_bits
        exponent -= dtype.mantissa_bits
        quantum = (exponent << real.mantissa_bits).bitcast(real)  # type: ignore[assignment]
        size *= (2 * exponent_bias(real) - exponent << real.mantissa_bits).bitcast(real)
    below = floor(size)
    chosen = where(_uniform(bits, real) < size - below, below + 1, below) * quantum
    return (chosen.bitcast(word) | sign).bitcast(real)
