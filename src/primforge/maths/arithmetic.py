"""The binary algorithms on values of any two types, and quantization, which is made of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from primforge.core.dtypes import BOOLEAN, S64, U8, U64, DType
from primforge.ir.expr import Expr, multiply_add, where
from primforge.maths.conversions import convert
from primforge.maths.elementary import maximum, minimum
from primforge.maths.integers import as_real, corners, exactly, may_saturate, narrowest, value_range

_RING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_EXTREMES = {"max": maximum, "min": minimum}
COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")
}
BINARY_ALGORITHMS = (*_RING, "div", *_EXTREMES, *COMPARISONS, "select")


class Arithmetic(NamedTuple):
    """Integers stay exact for as long as they can. Anything else is computed in `real`."""

    real: DType
    result: DType
    """Where no integer type holds a whole range, the one that suits the final result is used."""
    last: bool = False
    """Whether the value is stored next. Until then a negative one may still count."""

    def _unsigned(self, *operands: Expr) -> bool:
        return self.result is U64 and (self.last or any(each.dtype is U64 for each in operands))

    def to_real(self, value: Expr) -> Expr:
        return as_real(value, self.real) if may_saturate(value) else convert(value, self.real)

    def binary(
        self, algorithm: str, first: Expr, second: Expr, condition: Expr | None = None
    ) -> Expr:
        first, second = _number(first), _number(second)
        if first.dtype.is_float or second.dtype.is_float or algorithm == "div":
            first, second = self.to_real(first), self.to_real(second)
            if algorithm in _RING:
                return _RING[algorithm](first, second)  # type: ignore[no-any-return]
            if algorithm == "div":
                return first / second
        elif algorithm in _RING:
            extremes = corners(_RING[algorithm], first, second)
            return exactly(
                _RING[algorithm], extremes, first, second, unsigned=self._unsigned(first, second)
            )
        elif first.dtype is not second.dtype:
            extremes = [*value_range(first), *value_range(second)]
            common = narrowest(min(extremes), max(extremes))
            if common is None and algorithm in COMPARISONS:
                return _compare_with_unsigned(COMPARISONS[algorithm], first, second).cast(U8)
            # Saturating first changes nothing that the result's type could tell apart.
            unsigned = algorithm == "max" or (algorithm == "select" and self.result is U64)
            common = common or (U64 if unsigned else S64)
            first, second = convert(first, common), convert(second, common)
        if algorithm in COMPARISONS:
            return COMPARISONS[algorithm](first, second)
        if algorithm == "select":
            assert condition is not None
            return where(condition.cast(BOOLEAN), first, second)
        return _EXTREMES[algorithm](first, second)

    def scale_and_shift(self, value: Expr, scale: Expr | None, shift: Expr | None) -> Expr:
        if scale is None:
            return value if shift is None else self.binary("add", value, shift)
        if shift is None:
            return self.to_real(value) * self.to_real(scale)
        return multiply_add(*map(self.to_real, (value, scale, shift)))

    def dequantize(self, stored: Expr, scale: Expr | None, zero_point: Expr | None) -> Expr:
        centred = stored if zero_point is None else self.binary("sub", stored, zero_point)
        return self.scale_and_shift(centred, scale, None)

    def quantize(self, value: Expr, scale: Expr | None, zero_point: Expr | None) -> Expr:
        # A true division: multiplying by the reciprocal would move values across rounding ties.
        scaled = value if scale is None else self.binary("div", value, scale)
        stored = self.scale_and_shift(scaled, None, zero_point)
        return self.to_real(stored) if self.result.is_float and may_saturate(stored) else stored


def _number(value: Expr) -> Expr:
    return value.cast(U8) if value.dtype is BOOLEAN else value


def _compare_with_unsigned(
    compare: Callable[[Expr, Expr], Expr], first: Expr, second: Expr
) -> Expr:
    """One is a u64 and the other may be negative: then any stand-in for the u64 will do."""
    signed = second if first.dtype is U64 else first
    as_signed = compare(convert(first, S64), convert(second, S64))
    return where(signed < 0, as_signed, compare(first.cast(U64), second.cast(U64)))
