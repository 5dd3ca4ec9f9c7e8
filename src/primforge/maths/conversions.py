"""Conversions between element types, derived from their rows in the table of types.

Every narrow float goes through f32. A wider source gets there by rounding to odd, which keeps a
trace of the bits that it drops, so the final rounding gives what a single one would.
"""

from __future__ import annotations

import math

from primforge.core.dtypes import (
    BOOLEAN,
    F16,
    F32,
    F64,
    INDEX,
    S8,
    S16,
    S32,
    S64,
    U8,
    U16,
    U32,
    DType,
    unsigned,
)
from primforge.ir.expr import (
    Expr,
    constant,
    greater,
    lesser,
    narrow_to_half,
    round_even,
    round_to_integer,
    where,
    widen_half,
)

_SINGLE_EXPONENT = 0x7F800000
_SINGLE_NAN = 0x7FC00000
_FOLDED_AT_ONCE = 11


def storage_type(dtype: DType) -> DType:
    """The type of the `Expr` that holds one stored element; a 4-bit one lies in the low half."""
    if dtype.bits < 8 or dtype is BOOLEAN:
        return U8
    if dtype is INDEX:
        return S64
    return unsigned(dtype.bits) if _is_narrow_float(dtype) else dtype


def value_type(dtype: DType) -> DType:
    """The type that `decode` gives, which holds every value of `dtype` exactly."""
    if _is_narrow_float(dtype):
        return F32
    return S8 if dtype.kind == "signed" and dtype.bits < 8 else storage_type(dtype)


def decode(raw: Expr, dtype: DType, converts_half: bool) -> Expr:
    """The value of a stored element."""
    assert raw.dtype is storage_type(dtype), (raw, dtype)
    if dtype is BOOLEAN:
        return lesser(raw, 1)
    if _is_narrow_float(dtype):
        return _decode_float(raw, dtype, converts_half)
    if dtype.bits >= 8:
        return raw
    spare_bits = 8 - dtype.bits
    if dtype.kind == "signed":
        return (raw << spare_bits).bitcast(S8) >> spare_bits
    return raw & dtype.highest


def encode(value: Expr, dtype: DType, converts_half: bool) -> Expr:
    """The stored element nearest to `value`, ties to even. Types without infinities saturate."""
    if dtype is BOOLEAN:
        return convert(value.cast(BOOLEAN), U8)
    if _is_narrow_float(dtype):
        return _encode_float(_single_for(value, dtype), dtype, converts_half)
    if dtype.bits >= 8:
        return convert(value, dtype)
    code = _saturate(value, dtype, value_type(dtype)).bitcast(U8)
    return code & (1 << dtype.bits) - 1 if dtype.kind == "signed" else code


def convert(value: Expr, dtype: DType) -> Expr:
    """`value` as f32, f64 or an integer of 8 to 64 bits, by the rules of `encode`."""
    if dtype.is_float and value.dtype is not BOOLEAN:
        return value.cast(dtype)
    return _saturate(value, dtype, dtype)


def exponent_bias(dtype: DType) -> int:
    return (1 << dtype.exponent_bits - 1) - 1


def largest_finite(dtype: DType) -> float:
    special = {"ieee": 1 << dtype.mantissa_bits, "nan": 1, "none": 0}[dtype.specials]
    return _value_of(_magnitude_mask(dtype) - special, dtype)


def _value_of(code: int, dtype: DType) -> float:
    exponent, fraction = divmod(code, 1 << dtype.mantissa_bits)
    return math.ldexp(1 + fraction / (1 << dtype.mantissa_bits), exponent - exponent_bias(dtype))


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _saturate(value: Expr, limits: DType, dtype: DType) -> Expr:
    """The nearest integer in the range of `limits`, as a `dtype`."""
    if value.dtype is BOOLEAN:
        return where(value, constant(1, dtype), 0)
    if value.dtype.is_float:
        return _round_and_saturate(value, limits, dtype)
    if value.dtype.lowest < limits.lowest:
        value = greater(value, limits.lowest)
    if value.dtype.highest > limits.highest:
        value = lesser(value, limits.highest)
    return value.cast(dtype)


def _round_and_saturate(value: Expr, limits: DType, dtype: DType) -> Expr:
    lost_bits = max(limits.highest.bit_length() - value.dtype.mantissa_bits - 1, 0)
    highest_float = limits.highest >> lost_bits << lost_bits
    # `greater` turns NaN into the lower limit, which is all that an unsigned type needs.
    number = where(value == value, value, 0) if limits.lowest else value
    clamped = lesser(greater(number, limits.lowest), highest_float)
    if dtype.bits < 32:
        # This second clamp changes nothing, but lets the cast become a saturating pack.
        return _saturate(round_to_integer(clamped, S32), dtype, dtype)
    whole = round_to_integer(clamped, S32) if dtype is S32 else round_even(clamped).cast(dtype)
    return where(value > highest_float, limits.highest, whole) if lost_bits else whole


def _magnitude_mask(dtype: DType) -> int:
    return (1 << dtype.exponent_bits + dtype.mantissa_bits) - 1


def _infinity_code(dtype: DType) -> int:
    return (1 << dtype.exponent_bits) - 1 << dtype.mantissa_bits


def _nan_code(dtype: DType) -> int:
    if dtype.specials == "ieee":
        return _infinity_code(dtype) | 1 << dtype.mantissa_bits - 1
    return _magnitude_mask(dtype) if dtype.specials == "nan" else 0


def _saturation_point(dtype: DType) -> float:
    """The largest finite value or, in a type with infinities, the value that their code spells."""
    if dtype.specials == "ieee":
        return _value_of(_infinity_code(dtype), dtype)
    return largest_finite(dtype)


def _is_prefix_of(dtype: DType, wider: DType) -> bool:
    """Whether a code of `dtype` is the leading bits of the same value's code in `wider`."""
    return dtype.exponent_bits == wider.exponent_bits and dtype.specials == wider.specials


def _decode_float(raw: Expr, dtype: DType, converts_half: bool) -> Expr:
    if _is_prefix_of(dtype, F32):
        return (raw.cast(U32) << 32 - dtype.bits).bitcast(F32)
    if converts_half and _is_prefix_of(dtype, F16):
        return widen_half(raw.cast(U16) << 16 - dtype.bits)
    if converts_half and (dtype.specials, dtype.exponent_bits) in (("nan", 4), ("none", 2)):
        return _decode_by_way_of_half(raw, dtype)
    code = raw.cast(S32)
    magnitude = code & _magnitude_mask(dtype)
    aligned = magnitude << F32.mantissa_bits - dtype.mantissa_bits
    bits = aligned + (exponent_bias(F32) - exponent_bias(dtype) << F32.mantissa_bits)
    if dtype.mantissa_bits:
        # Scaling an integer avoids f32 subnormals, which some processors multiply very slowly.
        quantum = 2.0 ** (1 - exponent_bias(dtype) - dtype.mantissa_bits)
        subnormal = (magnitude.cast(F32) * quantum).bitcast(S32)
        bits = where(magnitude < 1 << dtype.mantissa_bits, subnormal, bits)
    else:
        # Without a mantissa there is no zero: code 0 is one more power of two.
        bits = greater(bits.bitcast(F32), 2.0 ** -exponent_bias(dtype)).bitcast(S32)
    if dtype.specials == "ieee":
        bits = where(magnitude >= _infinity_code(dtype), aligned | _SINGLE_EXPONENT, bits)
    elif dtype.specials == "nan":
        bits = where(magnitude == _nan_code(dtype), _SINGLE_NAN, bits)
    if dtype.has_sign:
        bits |= code << 32 - dtype.bits & S32.lowest
    return bits.bitcast(F32)


def _decode_by_way_of_half(raw: Expr, dtype: DType) -> Expr:
    """An f16 whose leading exponent bits are clear, but for the NaN, whose carry sets one."""
    shift, sign = F16.mantissa_bits - dtype.mantissa_bits, 1 << F16.bits - 1
    spare = F16.exponent_bits - dtype.exponent_bits
    half = ((raw.cast(S16) << shift + spare) >> spare).bitcast(U16)
    half &= sign | _magnitude_mask(dtype) << shift
    if dtype.specials == "nan":
        half |= half + (1 << shift) & sign >> 1
    return widen_half(half) * 2.0 ** (exponent_bias(F16) - exponent_bias(dtype))


def _encode_float(value: Expr, dtype: DType, converts_half: bool) -> Expr:
    if converts_half and dtype is F16:
        return narrow_to_half(value)
    is_nan, bits = value != value, value.bitcast(U32)
    if _is_prefix_of(dtype, F32):
        dropped = 32 - dtype.bits
        half = constant(1 << dropped - 1, U32)
        rounded = bits + where(bits & 1 << dropped != 0, half, half - 1)
        return (where(is_nan, _SINGLE_NAN, rounded) >> dropped).cast(storage_type(dtype))
    if dtype.mantissa_bits:
        code = _nearest_code(abs(value), dtype) | (bits >> 32 - dtype.bits & 1 << dtype.bits - 1)
    else:
        code = _nearest_power_code(value, dtype)
    return where(is_nan, _nan_code(dtype), code).cast(storage_type(dtype))


def _nearest_code(magnitude: Expr, dtype: DType) -> Expr:
    """Adding a float whose last place is that of the result makes the adder do the rounding."""
    dropped = F32.mantissa_bits - dtype.mantissa_bits
    smallest_normal = 2.0 ** (1 - exponent_bias(dtype))
    clamped = lesser(magnitude, _saturation_point(dtype))
    exponent = greater(clamped, smallest_normal).bitcast(U32) & _SINGLE_EXPONENT
    shifter = exponent + (dropped << F32.mantissa_bits)
    quanta = (clamped + shifter.bitcast(F32)).bitcast(U32) - shifter
    lowest_exponent = exponent_bias(F32) + 1 - exponent_bias(dtype)
    return quanta + (exponent >> dropped) - (lowest_exponent << dtype.mantissa_bits)


def _nearest_power_code(value: Expr, dtype: DType) -> Expr:
    """The code of the nearest power of two, ties upward, for a type that is only an exponent."""
    bits = lesser(value, _saturation_point(dtype)).bitcast(U32)
    exponent = bits + (1 << F32.mantissa_bits - 1) >> F32.mantissa_bits
    code = exponent - (exponent_bias(F32) - exponent_bias(dtype))
    return where(value < 1.5 * 2.0 ** -exponent_bias(dtype), 0, code)


def _single_for(value: Expr, dtype: DType) -> Expr:
    """An f32 that rounds to the same `dtype` as `value` does."""
    if value.dtype is F64:
        return _round_to_odd_single(value)
    exact_below = 1 << F32.mantissa_bits + 1
    if value.dtype.is_integer and min(value.dtype.highest, _saturation_point(dtype)) > exact_below:
        return _round_to_odd_integer(value)
    return convert(value, F32)


def _round_to_odd_single(value: Expr) -> Expr:
    nearest = value.cast(F32)
    widened, bits = nearest.cast(F64), nearest.bitcast(U32)
    truncated = where(abs(widened) > abs(value), bits - 1, bits)
    return where(widened != value, truncated | 1, bits).bitcast(F32)


def _round_to_odd_integer(value: Expr) -> Expr:
    """An integer as an f32, with the low bits of a large one folded into one bit.

    At least 13 bits stay, two more than any narrow float has. No f64 is used: a GPU may lack it.
    """
    low_bits = constant(0, value.dtype)
    for kept in range(F32.mantissa_bits + 1, value.dtype.bits, _FOLDED_AT_ONCE):
        is_large = value > 1 << kept
        if value.dtype.lowest:
            is_large |= value < -(1 << kept)
        folded = kept + _FOLDED_AT_ONCE - F32.mantissa_bits - 1
        low_bits = where(is_large, (1 << folded) - 1, low_bits)
    return ((value | (value & low_bits) + low_bits) & ~low_bits).cast(F32)
