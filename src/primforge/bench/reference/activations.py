"""The element-wise algorithms, each in a form that keeps its accuracy in the tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate, closed, real

# Enough for any of the functions below. Each one's own, tighter, figure is tested with it.
_ULPS = 8


def _smooth(function: Callable[[Array], Any], x: Estimate) -> Estimate:
    return real(function, x).blurred(_ULPS)


def logistic(x: Array) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def _gated(x: Estimate, gate: Estimate) -> Estimate:
    """x times a gate that shuts faster than x grows, so that the limit is 0 and not NaN."""
    return real(lambda value, share: np.where(share == 0, 0.0, value * share), x, gate)


def _smoothly_gated(gate: Callable[[Array], Any], x: Estimate) -> Estimate:
    # A kernel scales x before its exponential, which magnifies that rounding in the tail.
    value = _smooth(lambda each: np.where(gate(each) == 0, 0.0, each * gate(each)), x.blurred(2))
    return value.flushed()


def _parameter(x: Estimate, value: float) -> float:
    """A whole number keeps integers exact."""
    return int(value) if x.is_integer and value.is_integer() and abs(value) < 2**63 else value


def prelu(x: Estimate, slope: Estimate | float) -> Estimate:
    return closed(lambda value, factor: np.where(value > 0, value, value * factor), x, slope)


def _relu(x: Estimate, alpha: float) -> Estimate:
    return prelu(x, _parameter(x, alpha)) if alpha else closed(np.maximum, x, 0, ulps=0)


def _elu(x: Estimate, alpha: float) -> Estimate:
    return _smooth(lambda each: np.where(each > 0, each, alpha * np.expm1(each)), x)


def _clip(x: Estimate, alpha: float, beta: float) -> Estimate:
    for choose, bound, unbounded in ((np.maximum, alpha, -math.inf), (np.minimum, beta, math.inf)):
        if bound != unbounded:
            x = closed(choose, x, _parameter(x, bound), ulps=0)
    return x


def _hardsigmoid(x: Estimate, alpha: float, beta: float) -> Estimate:
    # The usual slope, 1/6, is itself rounded, and a kernel may do better than that.
    return _clip((x * alpha).blurred(1) + beta, 0.0, 1.0)


def normal_distribution(x: Array) -> Any:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)), np.float64) / 2


def tanh_distribution(x: Array) -> Any:
    return logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _swish(x: Estimate, alpha: float) -> Estimate:
    # With alpha 0 the gate is a half everywhere, and so at infinity.
    return _smoothly_gated(lambda each: logistic(alpha * each) if alpha else np.float64(0.5), x)


def _soft_relu(x: Estimate, alpha: float) -> Estimate:
    return _smooth(lambda each: np.logaddexp(0.0, alpha * each) / alpha, x.blurred(1)).flushed()


def power(x: Estimate, exponent: Estimate | float) -> Estimate:
    return real(np.power, x, exponent).blurred(_ULPS)


def _pow(x: Estimate, alpha: float, beta: float) -> Estimate:
    if x.is_integer and beta.is_integer() and 0 <= beta <= 64:
        return closed(lambda each: each.astype(object) ** int(beta), x) * _parameter(x, alpha)
    if alpha == 0:  # It is 0 wherever it is defined, and so is its limit.
        return real(lambda each: np.where(np.isnan(each), each, 0.0), power(x, beta), ulps=0)
    return power(x, beta) * alpha


def _linear(x: Estimate, alpha: float, beta: float) -> Estimate:
    if alpha.is_integer() and beta.is_integer():
        return x * _parameter(x, alpha) + _parameter(x, beta)
    return x * alpha + beta


# The function, and the defaults of the parameters that it has: alpha, then beta.
ACTIVATIONS: dict[str, tuple[Callable[..., Estimate], tuple[float, ...]]] = {
    "relu": (_relu, (0.0,)),
    "abs": (lambda x: closed(abs, x, ulps=0), ()),
    "clip": (_clip, (-math.inf, math.inf)),
    "clip_v2": (_clip, (-math.inf, math.inf)),
    "elu": (_elu, (1.0,)),
    "exp": (lambda x: _smooth(np.exp, x), ()),
    "gelu_erf": (lambda x: _smoothly_gated(normal_distribution, x), ()),
    "gelu_tanh": (lambda x: _smoothly_gated(tanh_distribution, x), ()),
    "hardsigmoid": (_hardsigmoid, (1 / 6, 0.5)),
    "hardswish": (lambda x, alpha, beta: _gated(x, _hardsigmoid(x, alpha, beta)), (1 / 6, 0.5)),
    "linear": (_linear, (1.0, 0.0)),
    "log": (lambda x: _smooth(np.log, x), ()),
    "logistic": (lambda x: _smooth(logistic, x), ()),
    "mish": (lambda x: _smoothly_gated(lambda each: np.tanh(np.logaddexp(0.0, each)), x), ()),
    "pow": (_pow, (1.0, 1.0)),
    "round": (lambda x: x if x.is_integer else real(np.rint, x, ulps=0), ()),
    "soft_relu": (_soft_relu, (1.0,)),
    "sqrt": (lambda x: real(np.sqrt, x), ()),
    "square": (lambda x: closed(lambda each: each * each, x), ()),
    "swish": (_swish, (1.0,)),
    "tanh": (lambda x: _smooth(np.tanh, x), ()),
}


def parameters_of(
    x: Estimate, algorithm: str, alpha: float | None, beta: float | None
) -> list[float]:
    """Those that the algorithm has, as a kernel that works on `x` holds them."""
    exact = np.float64 if x.is_integer else x.work.scalar
    return [
        float(exact(default if given is None else given))
        for default, given in zip(ACTIVATIONS[algorithm][1], (alpha, beta), strict=False)
    ]


def activate(
    x: Estimate, algorithm: str, alpha: float | None = None, beta: float | None = None
) -> Estimate:
    return ACTIVATIONS[algorithm][0](x, *parameters_of(x, algorithm, alpha, beta))
