"""Rounding to an element type, once.

`astype` will not do: it wraps integers, and ml_dtypes neither saturates nor goes from f64 in one
step. So values are first moved onto the type's grid in f64, after which `astype` is exact.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from primforge.core.dtypes import BOOLEAN, E8M0, F64, DType, parse_dtype

Array = NDArray[Any]


def widen(array: Array) -> Array:
    """The same values as f64, as s64, or as Python integers where s64 is too narrow."""
    if parse_dtype(array.dtype).is_float:
        with np.errstate(invalid="ignore"):  # Signalling NaNs are data too.
            return array.astype(np.float64)
    return array.astype(object if array.dtype.name == "uint64" else np.int64)


def convert(values: Array, dtype: object) -> Array:
    """Round to nearest even, and saturate if the type has no infinities."""
    target = parse_dtype(dtype)
    wide = (values if values.dtype == object else widen(values)).reshape(-1)
    with np.errstate(all="ignore"):
        if target is BOOLEAN:
            result = wide != 0
        elif target.is_integer:
            result = _to_integer(wide, target)
        elif target is F64:
            result = wide
        else:
            floats = wide if wide.dtype == np.float64 else _rounded_to_odd(wide)
            result = _to_power_of_two(floats) if target is E8M0 else _to_float(floats, target)
        return np.asarray(result.astype(target.numpy).reshape(values.shape))


def _to_integer(values: Array, target: DType) -> Array:
    if values.dtype == np.float64:
        values = np.rint(np.clip(np.nan_to_num(values, nan=0.0), -(2.0**65), 2.0**65))
        if target.bits == 64:  # f64 cannot hold the upper limit.
            values = np.frompyfunc(int, 1, 1)(values)
    elif target.bits == 64:
        values = values.astype(object)
    clipped: Array = np.minimum(np.maximum(values, target.lowest), target.highest)
    return clipped if target.bits == 64 else clipped.astype(np.int64)


def _rounded_to_odd(integers: Array) -> Array:
    """As f64, with a last bit that remembers what was dropped, so that it can round again."""
    floats = integers.astype(np.float64)
    for index in np.flatnonzero(abs(floats) >= 2.0**53):
        magnitude = abs(int(integers[index]))
        dropped = magnitude.bit_length() - 53
        kept, rest = divmod(magnitude, 1 << dropped)
        floats[index] = np.copysign(float((kept | (rest != 0)) << dropped), floats[index])
    return floats


def _to_float(values: Array, target: DType) -> Array:
    limits = ml_dtypes.finfo(target.scalar)  # type: ignore[no-untyped-call]
    exponent = np.maximum(np.frexp(values)[1] - 1, limits.minexp)
    spacing = np.ldexp(1.0, exponent - limits.nmant)
    rounded = np.rint(values / spacing) * spacing
    beyond = np.inf if target.specials == "ieee" else float(limits.max)
    rounded = np.where(abs(rounded) > float(limits.max), np.copysign(beyond, rounded), rounded)
    return np.where(np.isnan(rounded), 0.0, rounded) if target.specials == "none" else rounded


def _to_power_of_two(values: Array) -> Array:
    fraction, exponent = np.frexp(np.clip(values, 2.0**-127, 2.0**127))
    code = np.where(np.isnan(values), 255, exponent + 126 + (fraction >= 0.75))
    return code.astype(np.uint8).view(E8M0.numpy)
