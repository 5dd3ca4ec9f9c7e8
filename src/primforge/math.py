"""Functions for custom post-ops: `pf.post.custom(lambda x: x * pf.math.sigmoid(x))`.

Besides those defined here, every eltwise algorithm is a function of `(x, alpha=None, beta=None)`.
"""

from __future__ import annotations

from collections.abc import Callable as _Callable
from functools import cache as _cache

from primforge.api import tracing as _tracing
from primforge.api.tracing import Traced as _Traced
from primforge.maths.activations import ACTIVATIONS as _ACTIVATIONS
from primforge.ops.eltwise import activation_parameters as _activation_parameters


@_cache  # A pickle finds a function by its name, and must find the same one.
def _activation(name: str) -> _Callable[..., _Traced]:
    def function(x: object, alpha: float | None = None, beta: float | None = None) -> _Traced:
        return _tracing.record_activation(x, _activation_parameters(name, alpha, beta))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The eltwise algorithm {name!r}."
    return function


abs = _activation("abs")
exp = _activation("exp")
log = _activation("log")
round = _activation("round")
sigmoid = _activation("logistic")
sqrt = _activation("sqrt")
tanh = _activation("tanh")


def expm1(x: object) -> _Traced:
    """exp(x) - 1, accurate near 0."""
    return _tracing.record("expm1", x)


def log1p(x: object) -> _Traced:
    """log(1 + x), accurate near 0."""
    return _tracing.record("log1p", x)


def erf(x: object) -> _Traced:
    """The error function."""
    return _tracing.record("erf", x)


def floor(x: object) -> _Traced:
    """The largest whole number that is not above x."""
    return _tracing.record("floor", x)


def pow(x: object, y: object) -> _Traced:
    """x ** y."""
    return x**y if isinstance(x, _Traced) else _tracing.record("pow", x, y)


def minimum(x: object, y: object) -> _Traced:
    """The lesser, or NaN if either is."""
    return _tracing.record("minimum", x, y)


def maximum(x: object, y: object) -> _Traced:
    """The greater, or NaN if either is."""
    return _tracing.record("maximum", x, y)


def clip(x: object, low: object = None, high: object = None) -> _Traced:
    """x held between two bounds, which may be operands too. None is no bound."""
    above = maximum(x, float("-inf") if low is None else low)
    return above if high is None else minimum(above, high)


def where(condition: object, x: object, y: object) -> _Traced:
    """x where the condition holds, and y elsewhere."""
    return _tracing.record("where", condition, x, y)


def isnan(x: object) -> _Traced:
    """Whether x is a NaN."""
    return _tracing.record("ne", x, x)


def __getattr__(name: str) -> _Callable[..., _Traced]:
    if name not in _ACTIVATIONS:
        raise AttributeError(f"pf.math has no {name!r}. It has {', '.join(__dir__())}.")
    return _activation(name)


def __dir__() -> list[str]:
    own = {name for name in globals() if name[0] != "_" and name != "annotations"}
    return sorted(own | {entry.name for entry in _ACTIVATIONS.values()})
