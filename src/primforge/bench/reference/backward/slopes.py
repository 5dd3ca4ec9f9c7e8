"""The derivatives of the element-wise algorithms. At a kink they take the side that oneDNN takes.

Several are a difference of terms that nearly cancel in a tail, so their bounds go by those terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from primforge.bench.reference.activations import (
    logistic,
    normal_distribution,
    parameters_of,
    power,
    tanh_distribution,
)
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, real

_ULPS = 16

Function = Callable[[Array], Any]


def _smooth(function: Function, x: Estimate, terms: Function | None = None) -> Estimate:
    size = np.asarray((terms or function)(x.values), np.float64)
    return real(function, x).blurred(_ULPS, of=size).flushed()


def _between(x: Estimate, low: float, high: float, *, with_high: bool = False) -> Estimate:
    """Two steps, because trying an interval's ends could miss a plateau that lies between them."""
    above = real(lambda each: each > low, x, ulps=0)
    return above * real(lambda each: each <= high if with_high else each < high, x, ulps=0)


def leak(x: Estimate, slope: Estimate | float) -> Estimate:
    return real(lambda value, factor: np.where(value > 0, 1.0, factor), x, slope, ulps=0)


def _gated(x: Estimate, gate: Function, closing: Function, pace: Function) -> Estimate:
    """Of x times a gate whose own slope is `closing * pace`, and dies away faster than x grows."""

    def slope(each: Array) -> Any:
        own = closing(each) * pace(each)
        return gate(each) + np.where((own == 0) | np.isinf(each), 0.0, each * own)

    def terms(each: Array) -> Any:
        return gate(each) + np.where(np.isinf(each), 0.0, abs(each * pace(each)))

    return _smooth(slope, x.blurred(2), terms)


def _gelu_erf(x: Estimate) -> Estimate:
    def density(each: Array) -> Any:
        return np.exp(-each * each / 2) / math.sqrt(2 * math.pi)

    return _gated(x, normal_distribution, np.ones_like, density)


def _gelu_tanh(x: Estimate) -> Estimate:
    def pace(each: Array) -> Any:
        return tanh_distribution(each) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * each**2)

    return _gated(x, tanh_distribution, lambda each: tanh_distribution(-each), pace)


def _swish(x: Estimate, alpha: float) -> Estimate:
    def gate(each: Array) -> Any:
        return logistic(alpha * each) if alpha else np.full(each.shape, 0.5)

    return _gated(x, gate, lambda each: gate(-each), lambda each: alpha * gate(each))


def _mish(x: Estimate) -> Estimate:
    def soft(each: Array) -> Any:
        return np.logaddexp(0.0, each)

    return _gated(
        x, lambda each: np.tanh(soft(each)), lambda each: np.cosh(soft(each)) ** -2, logistic
    )


def _ramp(x: Estimate, alpha: float, beta: float) -> Estimate:
    return x * alpha + beta


def _hardswish(x: Estimate, alpha: float, beta: float) -> Estimate:
    ramp, rising = _ramp(x, alpha, beta), _ramp(x, alpha, beta) + x * alpha
    inside = real(lambda flag, slope: np.where(flag > 0, slope, 0.0), _between(ramp, 0, 1), rising)
    return inside + real(lambda each: each >= 1, ramp, ulps=0)


def _pow(x: Estimate, alpha: float, beta: float) -> Estimate:
    if not alpha or not beta:
        return Estimate.of(np.zeros(x.shape), x.work)
    return (power(x, Estimate.of(beta, x.work) - 1.0) * alpha * beta).blurred(1)


def _elu(x: Estimate, alpha: float) -> Estimate:
    def slope(each: Array) -> Any:
        return np.where(each > 0, 1.0, alpha * np.exp(each))

    return _smooth(slope, x, lambda each: np.where(each > 0, 0.0, alpha))


_AT_SOURCE: dict[str, Callable[..., Estimate]] = {
    "relu": leak,
    "abs": lambda x: real(np.sign, x, ulps=0),
    "clip": lambda x, alpha, beta: _between(x, alpha, beta, with_high=True),
    "clip_v2": _between,
    "elu": _elu,
    "exp": lambda x: _smooth(np.exp, x),
    "gelu_erf": _gelu_erf,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x, alpha, beta: _between(_ramp(x, alpha, beta), 0, 1) * alpha,
    "hardswish": _hardswish,
    "linear": lambda x, alpha, beta: Estimate.of(np.full(x.shape, alpha), x.work),
    "log": lambda x: real(np.reciprocal, x).blurred(1),
    "logistic": lambda x: _smooth(lambda each: logistic(each) * logistic(-each), x, logistic),
    "mish": _mish,
    "pow": _pow,
    "round": lambda x: Estimate.of(np.zeros(x.shape), x.work),
    "soft_relu": lambda x, alpha: _smooth(lambda each: logistic(alpha * each), x.blurred(1)),
    "sqrt": lambda x: real(lambda each: 0.5 / np.sqrt(each), x).blurred(2),
    "square": lambda x: x * 2.0,
    "swish": _swish,
    "tanh": lambda x: _smooth(lambda each: np.cosh(each) ** -2, x, np.ones_like),
}

_AT_RESULT: dict[str, Callable[..., Estimate]] = {
    "relu": leak,
    "clip_v2": _between,
    "elu": lambda y, alpha: real(lambda each: np.where(each > 0, 1.0, each + alpha), y),
    "exp": lambda y: y,
    "logistic": lambda y: (y - y * y).blurred(2, of=y.values),
    "sqrt": lambda y: real(lambda each: 0.5 / each, y).blurred(1),
    "tanh": lambda y: real(lambda each: 1 - each * each, y).blurred(2, of=np.ones(y.shape)),
}


def slope_at_source(
    x: Estimate, algorithm: str, alpha: float | None = None, beta: float | None = None
) -> Estimate:
    return _AT_SOURCE[algorithm](x, *parameters_of(x, algorithm, alpha, beta))


def slope_at_result(
    y: Estimate, algorithm: str, alpha: float | None = None, beta: float | None = None
) -> Estimate:
    return _AT_RESULT[algorithm](y, *parameters_of(y, algorithm, alpha, beta))
