"""Steps that a primitive applies to its result, in order, inside its kernel."""

from __future__ import annotations

from collections.abc import Callable as _Callable
from typing import Any as _Any

from primforge.api.request import Step
from primforge.api.request import step_of as _step_of
from primforge.api.tracing import trace as _trace
from primforge.core import checks as _checks
from primforge.core.dtypes import parse_dtype as _parse_dtype
from primforge.core.errors import InvalidArgument as _InvalidArgument
from primforge.maths.arithmetic import BINARY_ALGORITHMS as _BINARY_ALGORITHMS
from primforge.ops.binary import check_condition as _check_condition
from primforge.ops.eltwise import activation_parameters as _activation_parameters

__all__ = ["Step", "binary", "custom", "eltwise", "prelu", "sum"]


def _required(value: object, argument: str) -> object:
    if value is None:
        raise _InvalidArgument(f"{argument} is None: it must be an array, a number or a Desc.")
    return value


def _is_number(value: _Any, number: int) -> bool:
    """By its digits, whatever a subclass makes of `==`."""
    kind = type(value)
    if issubclass(kind, float):
        return float.__eq__(value, number)
    return issubclass(kind, int) and int.__eq__(value, number)


def eltwise(algorithm: str, alpha: float | None = None, beta: float | None = None) -> Step:
    """One of `pf.eltwise`'s algorithms."""
    return _step_of("eltwise", _activation_parameters(algorithm, alpha, beta), {})


def binary(
    algorithm: str,
    operand: object,
    *,
    scale: object = None,
    zero_point: object = None,
    condition: object = None,
) -> Step:
    """One of `pf.binary`'s algorithms, of the value and `scale * (operand - zero_point)`."""
    algorithm = _checks.choice(algorithm, "algorithm", _BINARY_ALGORITHMS)
    _check_condition(algorithm, condition is not None)
    tensors = {"_scale": scale, "_zero_point": zero_point, "_condition": condition}
    return _step_of("binary", (algorithm,), {"": _required(operand, "operand"), **tensors})


def sum(scale: object = 1.0, zero_point: object = 0, dtype: object = None) -> Step:
    """Add `scale * (stored - zero_point)` of what `out` held, read as `dtype` if that is given."""
    # The neutral values are left out, so that a sum of integers stays exact.
    tensors = {
        "_scale": None if _is_number(scale, 1) else scale,
        "_zero_point": None if _is_number(zero_point, 0) else zero_point,
    }
    return _step_of("sum", (None if dtype is None else _parse_dtype(dtype).name,), tensors)


def prelu(weights: object) -> Step:
    """Multiply the values that are not positive by `weights`."""
    return _step_of("prelu", (), {"": _required(weights, "weights")})


def custom(fn: _Callable[..., _Any], *operands: object) -> Step:
    """`fn(value, *operands)`, written with operators and `pf.math`. It is called once, now."""
    tensors = {
        f"_{number}" if number else "": _required(operand, f"operand {number}")
        for number, operand in enumerate(operands)
    }
    return _step_of("custom", (_trace(fn, 1 + len(operands)),), tensors)
