"""Conversions by ONNX's rules, where floats are truncated to integers and integers wrap."""

from __future__ import annotations

import functools
import math

from primforge.core.checks import choice
from primforge.core.dtypes import BOOLEAN, E8M0, F8_E4M3, F8_E5M2, F32, S32, U32, DType
from primforge.core.errors import InvalidArgument
from primforge.ir.expr import Expr, where
from primforge.maths.conversions import (
    decode,
    encode,
    largest_finite,
    storage_type,
    value_type,
)
from primforge.maths.division import truncate
from primforge.maths.elementary import clamp
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of, element_type
from primforge.onnx.walk import Tensor, Walk

_FRACTION = (1 << F32.mantissa_bits) - 1
_CARRIES = {"up": _FRACTION, "nearest": _FRACTION + 1 >> 1, "down": 0}
_LAST_E4M3_TIE = 464


def to_eight_bits(x: Expr, dtype: DType, saturate: int) -> Expr:
    """Ready to be stored as fp8. On our own, e5m2 would overflow and e4m3 would saturate."""
    if saturate:
        return clamp(x, -largest_finite(dtype), largest_finite(dtype))
    return where(abs(x) > _LAST_E4M3_TIE, math.nan, x) if dtype is F8_E4M3 else x


def _to_power_of_two(x: Expr, saturate: int, round_mode: str) -> Expr:
    magnitude, top = abs(x).cast(F32), largest_finite(E8M0)
    rounded = (magnitude.bitcast(U32) + _CARRIES[round_mode] & ~_FRACTION).bitcast(F32)
    rounded = where(magnitude <= 1 / top, 1 / top, where(magnitude < top, rounded, top))
    fits = magnitude == magnitude if saturate else (magnitude >= 1 / top) & (magnitude <= top)
    return where(fits, rounded, math.nan)


def _converted(x: Expr, dtype: DType, saturate: int, round_mode: str) -> Expr:
    if dtype is BOOLEAN:
        return x != 0
    if dtype in (F8_E4M3, F8_E5M2, E8M0):
        real = x if x.dtype.is_float else x.cast(F32)
        if dtype is E8M0:
            return _to_power_of_two(real, saturate, round_mode)
        return to_eight_bits(real, dtype, saturate)
    if dtype.is_float:
        return x
    if dtype.bits >= 8:
        return truncate(x) if x.dtype.is_float else x.cast(dtype)
    if x.dtype.is_float:  # What is out of range is undefined. ONNX's reference makes it 0.
        return where((x > dtype.lowest - 1) & (x < dtype.highest + 1), truncate(x), 0)
    return (((x.cast(S32) - dtype.lowest) & 15) + dtype.lowest).cast(value_type(dtype))


def converted(
    walk: Walk, x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    if dtype_of(x) is dtype:
        return x
    choice(round_mode, "round_mode", _CARRIES)
    rules = (saturate, round_mode) if dtype.is_float and dtype.bits == 8 else ()
    function = functools.partial(_converted, dtype=dtype, saturate=saturate, round_mode=round_mode)
    return walk.map(("cast", dtype.name, *rules), function, x, dtype=dtype)


@operator("Cast", since=6)
def cast(walk: Walk, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(walk, x, element_type(to), saturate, round_mode)


@operator("CastLike")
def cast_like(
    walk: Walk, x: Tensor, model: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return converted(walk, x, dtype_of(model), saturate, round_mode)


@operator("BitCast", limits="A NaN of fewer than 32 bits loses its payload.")
def bit_cast(walk: Walk, x: Tensor, *, to: int) -> Tensor:
    source, dtype = dtype_of(x), element_type(to)
    if source.bits != dtype.bits:
        raise InvalidArgument(f"{source} and {dtype} differ in width. Use Cast.")

    def reinterpreted(x: Expr) -> Expr:
        return decode(encode(x, source, False).bitcast(storage_type(dtype)), dtype, False)

    return walk.map(("bitcast", source.name, dtype.name), reinterpreted, x, dtype=dtype)
