"""Integer arithmetic that cannot overflow: each result is as wide as its range needs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from primforge.core.dtypes import F32, S32, S64, U64, DType
from primforge.ir.expr import Expr, constant, where

_CORNERS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def narrowest(low: float, high: float) -> DType | None:
    """The type to compute in for values in this range, if there is one."""
    fitting = (each for each in (S32, S64, U64) if each.lowest <= low and high <= each.highest)
    return next(fitting, None)


def corners(formula: Callable[[int, int], int], first: Expr, second: Expr) -> list[int]:
    """The values of a sum, difference or product among which its extremes are."""
    return [formula(left, right) for left in value_range(first) for right in value_range(second)]


@functools.lru_cache(maxsize=4096)
def value_range(value: Expr) -> tuple[int, int]:
    """Bounds on an integer expression: its type's, or tighter ones from how it was made."""
    lowest, highest = value.dtype.lowest, value.dtype.highest
    if value.is_constant:
        return value.attribute, value.attribute
    if value.operation in _CORNERS:
        found = corners(_CORNERS[value.operation], *value.arguments)
    elif value.operation == "cast" and not value.arguments[0].dtype.is_float:
        found = list(value_range(value.arguments[0]))
    else:
        return lowest, highest
    low, high = min(found), max(found)
    return (low, high) if lowest <= low and high <= highest else (lowest, highest)


def exactly(
    formula: Callable[..., Expr], extremes: Sequence[int], *operands: Expr, unsigned: bool
) -> Expr:
    """A formula of integer operands, whose values lie between the extremes.

    Where no type holds that range the result saturates: as a u64 if `unsigned`, else as an s64.
    """
    low, high = min(extremes), max(extremes)
    if dtype := narrowest(low, high):
        return formula(*(operand.cast(dtype) for operand in operands))
    dtype = U64 if low >= 0 or (unsigned and high > S64.highest) else S64
    wrapped = formula(*(operand.cast(dtype) for operand in operands))
    estimate = formula(*(operand.cast(F32) for operand in operands))
    # Wrapping changes a value by a multiple of 2^64, far more than the estimate's error.
    overflows = abs(estimate - wrapped.cast(F32)) > 2.0**63
    limit = where(estimate < 0, constant(dtype.lowest, dtype), dtype.highest)
    return where(overflows, limit, wrapped)
