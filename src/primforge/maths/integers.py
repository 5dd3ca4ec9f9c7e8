"""Integer arithmetic that cannot overflow: each result is as wide as its range needs."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from primforge.core.dtypes import F32, S32, S64, U64, DType
from primforge.ir.expr import Expr, constant, greater, lesser, where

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


class _Unsaturated(NamedTuple):
    """A number that may not fit 64 bits: its low ones, and a way to estimate it as a float."""

    wrapped: Expr
    estimate: Callable[[DType], Expr]

    def misses(self, dtype: DType) -> Expr:
        # Wrapping changes a value by a multiple of 2^64, far more than the estimate's error.
        return abs(self.estimate(F32) - self.wrapped.cast(dtype).cast(F32)) > 2.0**63


# What each result of `exactly` was before it saturated, for the steps that can go on from there.
# It goes by `id`, because comparing two weak references would compare their `Expr`s.
_unsaturated: dict[int, _Unsaturated] = {}


def _before_saturating(value: Expr) -> _Unsaturated:
    """Its estimate starts afresh from the exact bits, so that errors do not grow along a chain."""
    if not may_saturate(value):
        return _Unsaturated(value, value.cast)

    def estimate(real: DType) -> Expr:
        largest = float(np.finfo(real.numpy).max)  # An infinity times 0 would be no number.
        return lesser(greater(as_real(value, real), -largest), largest)

    return _Unsaturated(_unsaturated[id(value)].wrapped, estimate)


def exactly(
    formula: Callable[..., Expr], extremes: Sequence[int], *operands: Expr, unsigned: bool
) -> Expr:
    """A formula of integer operands, whose values lie between the extremes.

    Where no type holds that range the result saturates: as a u64 if `unsigned`, else as an s64.
    A further step of this kind, or `as_real`, starts from the value before that.
    """
    low, high = min(extremes), max(extremes)
    if (dtype := narrowest(low, high)) and not any(map(may_saturate, operands)):
        return formula(*(operand.cast(dtype) for operand in operands))
    dtype = (
        U64
        if (low >= 0 and not any(map(may_saturate, operands))) or (unsigned and high > S64.highest)
        else S64
    )
    parts = list(map(_before_saturating, operands))
    wrapped = formula(*(part.wrapped.cast(dtype) for part in parts))
    whole = _Unsaturated(
        wrapped, functools.cache(lambda real: formula(*(part.estimate(real) for part in parts)))
    )
    limit = where(whole.estimate(F32) < 0, constant(dtype.lowest, dtype), dtype.highest)
    result = where(whole.misses(dtype), limit, wrapped)
    if not may_saturate(result):
        _unsaturated[id(result)] = whole
        weakref.finalize(result, _unsaturated.pop, id(result), None)
    return result


def may_saturate(value: Expr) -> bool:
    return id(value) in _unsaturated


def as_real(value: Expr, real: DType) -> Expr:
    """A result of `exactly` that `may_saturate`, rounded once wherever either type holds it."""
    whole = _unsaturated[id(value)]
    beyond = where(whole.misses(U64), whole.estimate(real), whole.wrapped.cast(U64).cast(real))
    return where(whole.misses(S64), beyond, whole.wrapped.cast(S64).cast(real))
