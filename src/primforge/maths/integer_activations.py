"""The activations that are closed over integers, computed without rounding.

Each takes `x`, the maker of run-time scalars and its parameters' values, and gives None where those
values lead out of the integers. A result is as wide as its range needs, and saturates at 64 bits.
"""

from __future__ import annotations

from collections.abc import Callable

from primforge.core.dtypes import S64, U64
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.maths.elementary import Scalar
from primforge.maths.integers import exactly, narrowest

# Any higher power of 2 overflows 64 bits.
_LARGEST_EXPONENT = 64


def _is_whole(value: float) -> bool:
    return S64.lowest <= value <= U64.highest and value == int(value)


def _operand(value: float, scalar: Scalar) -> Expr:
    dtype = narrowest(value, value)
    assert dtype is not None, value
    return (constant if value in (0, 1) else scalar)(int(value), dtype)


def _exactly(formula: Callable[..., Expr], extremes: list[int], *operands: Expr) -> Expr:
    # Where neither 64-bit type holds the whole range, the source's own is the better guess.
    return exactly(formula, extremes, *operands, unsigned=operands[0].dtype is U64)


def _relu(x: Expr, scalar: Scalar, alpha: float) -> Expr | None:
    if not _is_whole(alpha):
        return None
    if alpha == 1 or x.dtype.kind == "unsigned":
        return x
    if alpha == 0:
        return greater(x, 0)
    extremes = [0, x.dtype.highest, x.dtype.lowest * int(alpha)]
    slope = _operand(alpha, scalar)
    return _exactly(lambda wide, slope: where(x > 0, wide, wide * slope), extremes, x, slope)


def _abs(x: Expr, scalar: Scalar) -> Expr:
    if x.dtype.kind == "unsigned":
        return x
    return _exactly(lambda wide: where(x < 0, -wide, wide), [0, -x.dtype.lowest], x)


def _linear(x: Expr, scalar: Scalar, alpha: float, beta: float) -> Expr | None:
    if not (_is_whole(alpha) and _is_whole(beta)):
        return None
    if alpha == 1 and beta == 0:
        return x
    extremes = [end * int(alpha) + int(beta) for end in (x.dtype.lowest, x.dtype.highest)]
    operands = x, _operand(alpha, scalar), _operand(beta, scalar)
    return _exactly(lambda wide, slope, shift: wide * slope + shift, extremes, *operands)


def _clip(x: Expr, scalar: Scalar, alpha: float, beta: float) -> Expr | None:
    raises, lowers = not alpha <= x.dtype.lowest, not beta >= x.dtype.highest
    if alpha > x.dtype.highest or beta < x.dtype.lowest:
        bound = min(max(alpha, x.dtype.lowest), beta)
        return _operand(bound, scalar) if _is_whole(bound) else None
    if (raises and not _is_whole(alpha)) or (lowers and not _is_whole(beta)):
        return None
    x = greater(x, _operand(alpha, scalar).cast(x.dtype)) if raises else x
    return lesser(x, _operand(beta, scalar).cast(x.dtype)) if lowers else x


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent == 0:
        return constant(1, x.dtype)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _pow(x: Expr, scalar: Scalar, alpha: float, beta: float) -> Expr | None:
    if not (_is_whole(alpha) and _is_whole(beta) and 0 <= beta <= _LARGEST_EXPONENT):
        return None
    extremes = [int(alpha) * end ** int(beta) for end in (x.dtype.lowest, 0, x.dtype.highest)]
    factor = _operand(alpha, scalar)
    return _exactly(lambda wide, by: _whole_power(wide, int(beta)) * by, extremes, x, factor)


INTEGER_ACTIVATIONS: dict[str, Callable[..., Expr | None]] = {
    "abs": _abs,
    "clip": _clip,
    "linear": _linear,
    "pow": _pow,
    "relu": _relu,
    "round": lambda x, scalar: x,
    "square": lambda x, scalar: _pow(x, scalar, 1, 2),
}
