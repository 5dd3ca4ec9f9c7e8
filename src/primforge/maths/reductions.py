"""The identity and the combining step of each kind of reduction."""

from __future__ import annotations

import math

from primforge.core.dtypes import DType
from primforge.ir.expr import Expr, constant, greater, lesser, multiply_add, where
from primforge.ir.stage import ReduceKind


def identity(kind: ReduceKind, dtype: DType) -> Expr:
    if kind in ("sum", "product"):
        return constant(int(kind == "product"), dtype)
    if kind == "min":
        return constant(math.inf if dtype.is_float else dtype.highest, dtype)
    return constant(-math.inf if dtype.is_float else dtype.lowest, dtype)


def combine(kind: ReduceKind, total: Expr, value: Expr) -> Expr:
    if kind == "sum":
        if value.operation == "multiply":
            return multiply_add(value.arguments[0], value.arguments[1], total)
        return total + value
    if kind == "product":
        return total * value
    extreme = lesser(value, total) if kind == "min" else greater(value, total)
    if kind == "max_of_numbers" or not value.dtype.is_float:
        return extreme
    # A NaN total stays, as it is the second operand. So only a NaN value needs a test.
    return where(value != value, value, extreme)


def add_compensated(total: Expr, error: Expr, value: Expr) -> tuple[Expr, Expr]:
    """Kahan's step: the new total, and what rounding took from it, to be added with the next."""
    corrected = value + error
    result = total + corrected
    # An infinite total has no rounding error, and the formula would make it a NaN.
    return result, where(abs(result) < math.inf, corrected - (result - total), 0)
