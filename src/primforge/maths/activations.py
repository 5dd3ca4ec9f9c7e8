"""The element-wise algorithms, with oneDNN's names and meanings of `alpha` and `beta`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from primforge.core.dtypes import BOOLEAN, U8, DType
from primforge.ir import expr
from primforge.ir.expr import Expr, constant, greater, lesser, multiply_add, where
from primforge.maths import elementary
from primforge.maths.conversions import convert, exponent_bias
from primforge.maths.elementary import LOG_TWO, Scalar, clamp, exp_factors, exp_limits
from primforge.maths.integer_activations import INTEGER_ACTIVATIONS
from primforge.maths.integers import as_real, may_saturate

Formula = Callable[..., Expr]


@dataclass(frozen=True)
class Activation:
    """A formula of `x` and, where they have a default here, `alpha` and `beta`."""

    name: str
    formula: Formula
    alpha: float | None
    beta: float | None
    compiled_betas: Collection[float]
    """Values besides 0, 1 and the default that simplify the formula enough to be compiled in."""


ACTIVATIONS: dict[str, Activation] = {}


def activation(
    *,
    alpha: float | None = None,
    beta: float | None = None,
    compiled_betas: Collection[float] = (),
    aliases: Collection[str] = (),
) -> Callable[[Formula], Formula]:
    """Register a formula under its name, less any trailing underscore."""

    def register(formula: Formula) -> Formula:
        name = formula.__name__.removesuffix("_")
        entry = Activation(name, formula, alpha, beta, compiled_betas)
        ACTIVATIONS.update(dict.fromkeys([name, *aliases], entry))
        return formula

    return register


def activate(
    name: str, x: Expr, alpha: float | None, beta: float | None, scalar: Scalar, real: DType
) -> Expr:
    """The algorithm `name` of `x`. None is a parameter's default.

    An integer gives an exact integer where the function is closed over them, and else a `real`.
    Parameters that do not simplify the formula are made by `scalar`, so kernels are shared.
    """
    entry = ACTIVATIONS[name]
    if x.dtype is BOOLEAN:
        x = convert(x, U8)
    if x.dtype.is_integer and entry.name in INTEGER_ACTIVATIONS:
        values = (value for value, _ in _taken(entry, alpha, beta))
        exact = INTEGER_ACTIVATIONS[entry.name](x, scalar, *values)
        if exact is not None:
            return exact
    x = as_real(x, real) if may_saturate(x) else convert(x, real)
    return entry.formula(x, *parameters_of(entry, alpha, beta, scalar, real))


def _taken(entry: Activation, alpha: float | None, beta: float | None) -> list[tuple[float, bool]]:
    """Each parameter that the formula has, and whether it is compiled in."""
    given = [(alpha, entry.alpha, ()), (beta, entry.beta, entry.compiled_betas)]
    return [
        (default, True) if value is None else (value, value in {0, 1, default, *compiled})
        for value, default, compiled in given
        if default is not None
    ]


def parameters_of(
    entry: Activation, alpha: float | None, beta: float | None, scalar: Scalar, real: DType
) -> list[Expr]:
    taken = _taken(entry, alpha, beta)
    return [(constant if is_easy else scalar)(value, real) for value, is_easy in taken]


def _times(x: Expr, alpha: Expr) -> Expr:
    """alpha * x, in which a zero alpha takes an infinite x to the limit 0."""
    return where(elementary.is_nan(x), x, 0) if alpha.equals(0) else x * alpha


@activation(alpha=0.0, aliases=["relu_use_dst_for_bwd"])
def relu(x: Expr, alpha: Expr) -> Expr:
    return greater(0, x) if alpha.equals(0) else where(x > 0, x, x * alpha)


@activation(aliases=["tanh_use_dst_for_bwd"])
def tanh(x: Expr) -> Expr:
    return elementary.tanh(x)


@activation(alpha=1.0, aliases=["elu_use_dst_for_bwd"])
def elu(x: Expr, alpha: Expr) -> Expr:
    return where(x > 0, x, alpha * elementary.expm1_nonpositive(x))


@activation()
def square(x: Expr) -> Expr:
    return x * x


@activation()
def abs_(x: Expr) -> Expr:
    return abs(x)


@activation(aliases=["sqrt_use_dst_for_bwd"])
def sqrt(x: Expr) -> Expr:
    return expr.sqrt(x)


@activation(alpha=1.0, beta=0.0)
def linear(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    if beta.equals(0):
        return _times(x, alpha)
    return _times(x, alpha) + beta if alpha.equals(0) else multiply_add(x, alpha, beta)


@activation(alpha=1.0)
def soft_relu(x: Expr, alpha: Expr) -> Expr:
    """log(1 + exp(alpha x)) / alpha, as a ramp plus what the curve adds to it."""
    scaled = _times(x, alpha)
    ramp = greater(x, 0) if alpha.equals(1) else where(scaled > 0, x, 0)
    return ramp + elementary.log1p_of_fraction(elementary.exp_nonpositive(-abs(scaled))) / alpha


def hard_slope(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    if alpha is constant(1 / 6, x.dtype) and beta.equals(0.5):
        # Adding first is exact near -3, where x / 6 + 1 / 2 would cancel.
        return (x + 3) * alpha
    return linear(x, alpha, beta)


@activation(alpha=1 / 6, beta=0.5)
def hardsigmoid(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return clamp(hard_slope(x, alpha, beta), 0, 1)


@activation(alpha=1 / 6, beta=0.5)
def hardswish(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    slope = hard_slope(x, alpha, beta)
    return where(slope <= 0, 0, x * lesser(slope, 1))


@activation(aliases=["logistic_use_dst_for_bwd"])
def logistic(x: Expr) -> Expr:
    return elementary.sigmoid(x)


@activation(aliases=["exp_use_dst_for_bwd"])
def exp(x: Expr) -> Expr:
    return elementary.exp(x)


@activation()
def log(x: Expr) -> Expr:
    return elementary.log(x)


@activation(alpha=1.0)
def swish(x: Expr, alpha: Expr) -> Expr:
    """x / (1 + exp(-alpha x))."""
    if alpha.equals(0):
        return x * 0.5
    low, high = exp_limits(x.dtype)
    scaled = greater(-high, x * alpha)
    near_one, scale = exp_factors(lesser(-low, scaled), sign=-1)
    # At the clamp the denominator is infinite, so the numerator must not be.
    numerator = scaled if alpha.equals(1) else where(scaled > -high, x, scaled)
    return numerator / multiply_add(near_one, scale, 1)


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi) / LOG_TWO
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_tanh_argument(exponent: int) -> float:
    """The x at which gelu_tanh's cubic equals `exponent`, by the hyperbolic form of its root."""
    unit = math.sqrt(_GELU_LINEAR / _GELU_CUBIC / 3)
    return 2 * unit * math.sinh(math.asinh(1.5 * exponent / _GELU_LINEAR / unit) / 3)


@activation()
def gelu_tanh(x: Expr) -> Expr:
    """x (1 + tanh(u)) / 2 = x / (1 + exp(-2 u)), for u = sqrt(2 / pi) (x + 0.044715 x^3)."""
    bias = exponent_bias(x.dtype)
    numerator = greater(_gelu_tanh_argument(-bias - 1), x)
    clamped = lesser(_gelu_tanh_argument(bias), numerator)
    slope = multiply_add(clamped * clamped, -_GELU_CUBIC, -_GELU_LINEAR)
    near_one, scale = elementary.exp2_factors(clamped, slope)
    return numerator / multiply_add(near_one, scale, 1)


@activation()
def gelu_erf(x: Expr) -> Expr:
    """x P(N(0, 1) < x) = max(x, 0) - |x| P(N(0, 1) > |x|), which cancels in neither tail."""
    magnitude, tail, scale = elementary.normal_tail_factors(abs(x))
    return multiply_add(-(magnitude * scale), tail, greater(x, 0))


@activation()
def mish(x: Expr) -> Expr:
    """x tanh(log(1 + e)) = x w / (w + 2), for e = exp(x) and w = e (e + 2)."""
    factor = greater(exp_limits(x.dtype)[0], x)
    near_one, scale = exp_factors(lesser(x.dtype.mantissa_bits * LOG_TWO, factor))
    exponential = near_one * scale
    square_less_one = exponential * (exponential + 2)
    return factor * (square_less_one / (square_less_one + 2))


@activation(alpha=-math.inf, beta=math.inf, aliases=["clip_v2", "clip_v2_use_dst_for_bwd"])
def clip(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    raised = x if alpha.equals(-math.inf) else greater(alpha, x)
    return raised if beta.equals(math.inf) else lesser(beta, raised)


@activation(alpha=1.0, beta=1.0, compiled_betas=elementary.EASY_EXPONENTS)
def pow_(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return _times(elementary.power(x, beta), alpha)


@activation()
def round_(x: Expr) -> Expr:
    return expr.round_even(x)
