"""Errors of the elementary functions and activations in ulps, with and without fused operations."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import mpmath
import numpy as np
import pytest
import scipy.special

from primforge.ir.expr import constant
from primforge.maths import elementary
from primforge.maths.activations import ACTIVATIONS, activate
from tests.support.expressions import evaluate

INF = math.inf
# The baseline instruction set has no fused multiply-add.
each_rounding = pytest.mark.parametrize("isa", [None, "SSE41"])

# A reference is written once, over either library: doubles judge f32, and mpmath judges f64.
DOUBLES = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "pi")},
    erf=scipy.special.erf,
    ncdf=scipy.special.ndtr,
    mpf=float,
)


def ramp(x):
    return (x + abs(x)) / 2


def softplus(m, x):
    return ramp(x) + m.log1p(m.exp(-abs(x)))


def gelu_tanh(m, x):
    return x / (1 + m.exp(-2 * m.sqrt(2 / m.pi) * (x + m.mpf("0.044715") * x**3)))


def hardsigmoid(m, x):
    return np.minimum(np.maximum((x + 3) / 6, 0), 1)


REFERENCES: dict[str, Callable] = {
    "elu": lambda m, x: ramp(x) + m.expm1(-ramp(-x)),
    "erf": lambda m, x: m.erf(x),
    "exp": lambda m, x: m.exp(x),
    "exp_nonpositive": lambda m, x: m.exp(x),
    "expm1": lambda m, x: m.expm1(x),
    "gelu_erf": lambda m, x: x * m.ncdf(x),
    "gelu_tanh": gelu_tanh,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda m, x: x * hardsigmoid(m, x),
    "log": lambda m, x: m.log(x),
    "log1p": lambda m, x: m.log1p(x),
    "logistic": lambda m, x: 1 / (1 + m.exp(-x)),
    "mish": lambda m, x: x * m.tanh(softplus(m, x)),
    "soft_relu": softplus,
    "sqrt": lambda m, x: m.sqrt(x),
    "square": lambda m, x: x * x,
    "swish": lambda m, x: x / (1 + m.exp(-x)),
    "tanh": lambda m, x: m.tanh(x),
}


class Bound(NamedTuple):
    name: str
    single: float
    double: float
    low: float = -INF
    high: float = INF
    flushes: bool = False
    """A result below FLUSH_BELOW may be anything smaller, such as 0."""


FLUSH_BELOW = {np.float32: 1e-36, np.float64: 1e-304}
BOUNDS = [
    Bound("elu", 1.5, 1.5),
    Bound("erf", 2, 2),
    Bound("exp", 1.5, 1.5),
    Bound("exp_nonpositive", 2.5, 1.5, high=0, flushes=True),
    Bound("expm1", 2, 2),
    Bound("gelu_erf", 5, 5, low=0),
    Bound("gelu_erf", 10, 6, low=-2, high=0),
    Bound("gelu_erf", 45, 6, low=-5, high=-2),
    Bound("gelu_erf", 300, 6, high=-5, flushes=True),
    Bound("gelu_tanh", 3, 3, low=0),
    Bound("gelu_tanh", 8, 8, low=-2, high=0),
    Bound("gelu_tanh", 40, 40, low=-5, high=-2),
    Bound("gelu_tanh", 150, 1500, high=-5, flushes=True),
    Bound("hardsigmoid", 2, 2),
    Bound("hardswish", 3, 3),
    Bound("log", 1.5, 1.5, low=0),
    Bound("log1p", 1.5, 1.5, low=-1),
    Bound("logistic", 4, 3),
    Bound("mish", 6, 5, flushes=True),
    Bound("soft_relu", 4, 3, flushes=True),
    Bound("sqrt", 0.5, 0.5, low=0),
    Bound("square", 0.5, 0.5),
    Bound("swish", 4, 3, flushes=True),
    Bound("tanh", 3, 3),
]
POWER_BOUND = Bound("pow", 2, 2)


def function_named(name):
    if name in ACTIVATIONS:
        return lambda x: activate(name, x, None, None, constant, x.dtype)
    return getattr(elementary, name)


def random_floats(real, count, seed=0):
    """Finite numbers, evenly over the exponents."""
    size = np.dtype(real).itemsize
    values = np.frombuffer(np.random.default_rng(seed).bytes(count * size), real)
    return values[np.isfinite(values)]


@functools.cache
def samples(real):
    """Every exponent, and more closely where the functions bend, underflow and overflow."""
    info, rng = np.finfo(real), np.random.default_rng(1)
    count = 100_000 if real is np.float32 else 250
    overflow = math.log(info.max)
    spans = [(-1, 1), (-5, 5), (-40, 40), (-1.2 * overflow, overflow), (overflow - 1, overflow + 1)]
    near_zero = rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant - 3, 0, count)
    edges = np.array([1, info.max, info.tiny, info.smallest_subnormal])
    parts = [rng.uniform(*span, count) for span in spans]
    parts += [random_floats(real, count), near_zero, 1 + near_zero, edges, -edges]
    return np.concatenate(parts).astype(real)


def ulps(got, exact, real):
    """The distance from `exact` (doubles, or mpmath numbers for f64) in its last place."""
    info = np.finfo(real)
    with np.errstate(all="ignore"):
        nearest = exact.astype(real)
        exponent = np.frexp(np.maximum(abs(nearest), info.tiny))[1]
        last_place = np.ldexp(1.0, exponent - info.nmant - 1)
        error = (abs(got.astype(exact.dtype) - exact) / last_place).astype(float)
    same = (got == nearest) | (np.isnan(got) & np.isnan(nearest))
    return np.where(np.isfinite(nearest) & ~np.isnan(got), error, np.where(same, 0, INF))


def exact_values(name, x):
    if x.dtype == np.float32:
        with np.errstate(all="ignore"):
            return REFERENCES[name](DOUBLES, x.astype(float))
    with mpmath.workprec(100):
        return np.array([REFERENCES[name](mpmath, mpmath.mpf(value)) for value in x])


@functools.cache
def judged_samples(bound, real):
    x = samples(real)
    x = x[(bound.low < x) & (x <= bound.high)]
    if real is np.float64 and bound.name not in ("log", "log1p", "sqrt"):
        # mpmath is slow to write out exp(1e300); the tests of special values cover such arguments.
        x = x[abs(x) < 1e6]
    return x, exact_values(bound.name, x)


def errors(bound, x, exact, isa):
    real = x.dtype.type
    got = evaluate(function_named(bound.name), x, isa=isa)
    flushed = bound.flushes & (abs(exact) < FLUSH_BELOW[real]) & (abs(got) < FLUSH_BELOW[real])
    return np.where(flushed, 0, ulps(got, exact, real))


@each_rounding
@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("bound", BOUNDS, ids=lambda bound: f"{bound.name}:{bound.low}")
def test_error_is_within_its_bound(bound, real, isa):
    x, exact = judged_samples(bound, real)
    error = errors(bound, x, exact, isa)
    limit = bound.single if real is np.float32 else bound.double
    assert error.max() <= limit, f"at {x[error.argmax()]!r}"


@functools.cache
def power_samples(real, seed=2):
    """Bases of every size and near 1, with exponents that spread the results over the range."""
    count = 100_000 if real is np.float32 else 1000
    rng, info = np.random.default_rng(seed), np.finfo(real)
    near_one = 1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(1 - info.nmant, -1, count)
    parts = [abs(random_floats(real, count, seed)), rng.uniform(0.6, 1.5, count), near_one]
    x = np.concatenate(parts).astype(real)
    x = x[(x != 0) & (x != 1)]
    y = (rng.uniform(-1.2, 1.05, len(x)) * math.log(info.max) / np.log(x)).astype(real)
    if real is np.float32:
        return x, y, x.astype(float) ** y.astype(float)
    with mpmath.workprec(100):
        return x, y, np.array([mpmath.power(*pair) for pair in zip(x, y, strict=True)])


@each_rounding
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_power_is_accurate_over_the_whole_range_of_results(real, isa):
    x, y, exact = power_samples(real)
    error = ulps(evaluate(elementary.power, x, y, isa=isa), exact, real)
    limit = POWER_BOUND.single if real is np.float32 else POWER_BOUND.double
    assert error.max() <= limit, f"at {x[error.argmax()]!r} ** {y[error.argmax()]!r}"


@pytest.mark.parametrize("exponent", sorted(elementary.EASY_EXPONENTS))
def test_compiled_in_exponents_are_as_accurate(exponent):
    x = samples(np.float32)
    with np.errstate(all="ignore"):
        exact = x.astype(float) ** exponent
    got = evaluate(lambda x: elementary.power_by(x, exponent, scalar=None), x)
    assert ulps(got, exact, np.float32).max() <= POWER_BOUND.single


def table_row(bound):
    low = f"{bound.low:g} < " if bound.low > -INF else ""
    high = f" <= {bound.high:g}" if bound.high < INF else ""
    arguments = f"{low}x{high}" if low or high else "all"
    cells = [f"`{bound.name}`", arguments, f"{bound.single:g}", f"{bound.double:g}"]
    return "| " + " | ".join([*cells, "yes" if bound.flushes else "no"]) + " |"


def test_the_documented_bounds_are_the_tested_ones():
    page = (Path(__file__).parents[1] / "docs/accuracy.md").read_text()
    section = page.split("\n## ")[1]
    documented = [line for line in section.splitlines() if line.startswith("| `")]
    assert documented == [table_row(bound) for bound in [*BOUNDS, POWER_BOUND]]
