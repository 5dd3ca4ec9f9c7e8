"""What the activations give at special values, with other parameters and for integers."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from primforge.core.dtypes import F32, F64, S8, S32, S64, U8, U32, U64
from primforge.ir.expr import constant, node
from primforge.maths import elementary
from primforge.maths.activations import ACTIVATIONS, activate
from tests.support.expressions import evaluate

INF, NAN = math.inf, math.nan
each_real = pytest.mark.parametrize("real", [np.float32, np.float64])
each_rounding = pytest.mark.parametrize("isa", [None, "SSE41"])


def run(name, x, alpha=None, beta=None, isa=None):
    """Parameters that are not compiled in are loaded from arrays, so that nothing folds them."""
    real = F64 if x.dtype == np.float64 else F32
    parameters = []

    def record(value, dtype):
        parameters.append(np.full(len(x), value, dtype.numpy))
        return node("argument", dtype, attribute=len(parameters))

    def function(value, *loaded):
        pending = iter(loaded)
        return activate(name, value, alpha, beta, lambda *_: next(pending), real)

    source = next(row for row in (F32, F64, S8, U8, S32, U32, S64, U64) if row.numpy == x.dtype)
    activate(name, node("argument", source, attribute=0), alpha, beta, record, real)
    return evaluate(function, x, *parameters, isa=isa)


# The values at -inf, 0 and +inf.
LIMITS = {
    "abs": (INF, 0, INF),
    "clip": (-INF, 0, INF),
    "elu": (-1, 0, INF),
    "exp": (0, 1, INF),
    "gelu_erf": (0, 0, INF),
    "gelu_tanh": (0, 0, INF),
    "hardsigmoid": (0, 0.5, 1),
    "hardswish": (0, 0, INF),
    "linear": (-INF, 0, INF),
    "log": (NAN, -INF, INF),
    "logistic": (0, 0.5, 1),
    "mish": (0, 0, INF),
    "pow": (-INF, 0, INF),
    "relu": (0, 0, INF),
    "round": (-INF, 0, INF),
    "soft_relu": (0, math.log(2), INF),
    "sqrt": (NAN, 0, INF),
    "square": (INF, 0, INF),
    "swish": (0, 0, INF),
    "tanh": (-1, 0, 1),
}


@each_real
@each_rounding
@pytest.mark.parametrize("name", sorted({entry.name for entry in ACTIVATIONS.values()}))
def test_infinities_give_the_limit_and_nan_propagates(name, real, isa):
    low, middle, high = LIMITS[name]
    got = run(name, real([-INF, INF, NAN, -NAN, 0.0, -0.0]), isa=isa)
    assert_array_equal(got[:4], [low, high, NAN, NAN])
    assert_allclose(got[4:], middle, 2 * np.finfo(real).eps)


@each_real
@each_rounding
@pytest.mark.parametrize(
    "name", ["gelu_erf", "gelu_tanh", "hardswish", "mish", "soft_relu", "swish"]
)
def test_smooth_ramps_are_exactly_relu_far_out(name, real, isa):
    far = real([1e4, 1e9, 1e30, np.finfo(real).max])
    assert_array_equal(run(name, np.concatenate([-far, far]), isa=isa), [*0 * far, *far])


@each_rounding
@pytest.mark.parametrize("name, low", [("tanh", -1), ("logistic", 0), ("hardsigmoid", 0)])
def test_bounded_functions_stay_in_their_range(name, low, isa):
    got = run(name, np.linspace(-20, 20, 1_000_001, dtype=np.float32), isa=isa)
    assert got.min() >= low and got.max() == 1


@each_real
@each_rounding
@pytest.mark.parametrize("name", ["erf", "exp", "expm1", "log", "log1p", "tanh"])
def test_elementary_functions_have_the_special_values_of_c(name, real, isa):
    x = real([-INF, -1e30, -2, -1, -0.0, 0.0, 1e30, INF, NAN])
    with np.errstate(all="ignore"):
        wanted = getattr(scipy.special if name == "erf" else np, name)(x)
    got = evaluate(getattr(elementary, name), x, isa=isa)
    assert_allclose(got, wanted, 4 * np.finfo(real).eps)
    assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@each_real
@each_rounding
def test_masked_scores_give_exactly_zero(real, isa):
    x = real([-INF, np.finfo(real).min, -1e4, -0.0, 0, NAN])
    assert_array_equal(evaluate(elementary.exp_nonpositive, x, isa=isa), [0, 0, 0, 1, 1, NAN])


def assert_is_c_power(got, x, y):
    with np.errstate(all="ignore"):
        wanted = np.float_power(x, y).astype(x.dtype)
    assert_allclose(got, wanted, 4 * np.finfo(x.dtype).eps)
    numbers = ~np.isnan(wanted)
    assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))


POWER_OPERANDS = [
    sign * value
    for value in (0.0, 0.5, 1, 2, 2.5, 3, 7, 2**24 - 1, 2**24, 1e30, INF, NAN)
    for sign in (1, -1)
]


@each_real
@each_rounding
def test_power_has_the_special_values_of_c(real, isa):
    x, y = real(list(itertools.product(POWER_OPERANDS, repeat=2))).T.copy()
    assert_is_c_power(evaluate(elementary.power, x, y, isa=isa), x, y)


@pytest.mark.parametrize("exponent", [*sorted(elementary.EASY_EXPONENTS), 5, -2.5])
def test_a_planned_exponent_has_the_same_special_values(exponent):
    x = np.float32(POWER_OPERANDS)
    got = evaluate(lambda x: elementary.power_by(x, exponent, constant), x)
    assert_is_c_power(got, x, np.full_like(x, exponent))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extrema_propagate_nan(name):
    ours, theirs = getattr(elementary, name), getattr(np, name)
    x, y = np.float32(list(itertools.product([-INF, -1, 2, INF, NAN], repeat=2))).T.copy()
    assert_array_equal(evaluate(ours, x, y), theirs(x, y))
    for number in (0, NAN):
        assert_array_equal(evaluate(lambda x, y=number: ours(x, y), x), theirs(x, number))
        assert_array_equal(evaluate(lambda x, y=number: ours(y, x), x), theirs(x, number))
    wholes = np.uint64([0, 2**63, 2**64 - 1])
    assert_array_equal(evaluate(ours, wholes, wholes[::-1]), theirs(wholes, wholes[::-1]))


DEFINITIONS = {
    "relu": lambda x, alpha, beta: np.where(x > 0, x, alpha * x),
    "elu": lambda x, alpha, beta: np.where(x > 0, x, alpha * np.expm1(x)),
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "soft_relu": lambda x, alpha, beta: np.logaddexp(0, alpha * x) / alpha,
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "hardswish": lambda x, alpha, beta: x * np.clip(alpha * x + beta, 0, 1),
    "swish": lambda x, alpha, beta: x * scipy.special.expit(alpha * x),
    "clip": lambda x, alpha, beta: np.minimum(np.maximum(x, alpha), beta),
    "pow": lambda x, alpha, beta: alpha * x**beta,
}


@pytest.mark.parametrize("alpha, beta", [(0, 1), (1, 0), (0.25, 2.5), (-1.5, 3), (2, -0.75)])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_alpha_and_beta_mean_what_they_do_in_onednn(name, alpha, beta):
    x = np.append(np.arange(-30, 30, 0.125), NAN)
    with np.errstate(all="ignore"):
        wanted = DEFINITIONS[name](x, alpha, beta)
    assert_allclose(run(name, x.astype(np.float32), alpha, beta), wanted, 1e-6)


@pytest.mark.parametrize(
    "name, alpha, beta, low, high",
    [
        ("swish", 1.702, None, 0, INF),
        ("swish", -2, None, -INF, 0),
        ("swish", 0, None, -INF, INF),
        ("soft_relu", -1, None, -INF, 0),
        ("hardswish", -0.25, 0.5, -INF, 0),
        ("hardsigmoid", 0, 0.25, 0.25, 0.25),
        ("linear", 0, 3, 3, 3),
        ("elu", 2, None, -2, INF),
    ],
)
def test_limits_follow_the_parameters(name, alpha, beta, low, high):
    assert_array_equal(run(name, np.float32([-INF, INF, NAN]), alpha, beta), [low, high, NAN])


def test_round_takes_ties_to_even():
    assert_array_equal(run("round", np.float32([-2.5, -0.6, 0.5, 1.5])), [-2, -1, 0, 2])


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_new_parameter_gives_the_same_expression(name):
    def build(alpha, beta):
        slots = itertools.count(1)

        def scalar(value, dtype):
            return node("argument", dtype, attribute=next(slots))

        return activate(name, node("argument", F32, attribute=0), alpha, beta, scalar, F32)

    assert build(0.3, 2.2) is build(-7, 9)


EXACT = {
    "abs": lambda x, alpha, beta: abs(x),
    "clip": lambda x, alpha, beta: min(max(x, alpha), beta),
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "pow": lambda x, alpha, beta: alpha * x**beta,
    "relu": lambda x, alpha, beta: x if x > 0 else alpha * x,
    "round": lambda x, alpha, beta: x,
    "square": lambda x, alpha, beta: x * x,
}


@pytest.mark.parametrize("dtype", [S8, U8, S32, U32, S64, U64], ids=repr)
@pytest.mark.parametrize(
    "name, alpha, beta",
    [
        *[(name, None, None) for name in ("abs", "round", "square")],
        *[("relu", alpha, None) for alpha in (0, -3, 2**40)],
        *[("clip", *bounds) for bounds in [(0, 6), (-INF, 2**31), (300, INF), (-9, -4), (5, 2)]],
        *[("linear", *terms) for terms in [(1, 1), (3, 2**35), (-2, 7)]],
        *[("pow", *terms) for terms in [(5, 0), (1, 3), (-2, 2), (1, 40)]],
    ],
)
def test_integers_are_exact_and_saturate_at_64_bits(name, alpha, beta, dtype):
    near = {2**bits + step for bits in range(65) for step in (-1, 0, 1)} | {3037000499, 3037000500}
    values = [x for x in near | {-x for x in near} if dtype.lowest <= x <= dtype.highest]
    got = run(name, np.array(values, dtype.numpy), alpha, beta)
    exact = [EXACT[name](x, alpha, beta) for x in values]
    limits = U64 if min(exact) >= 0 else S64
    assert got.dtype.kind in "iu"
    assert got.tolist() == [min(max(value, limits.lowest), limits.highest) for value in exact]


@pytest.mark.parametrize(
    "name, alpha, beta",
    [("relu", 0.5, 0), ("clip", 0.5, 3), ("linear", 2, 0.25), ("pow", 1, -1), ("elu", 1, 0)],
)
def test_integers_become_floats_where_the_function_leaves_them(name, alpha, beta):
    x = np.int32([-7, -1, 2, 9])
    got = run(name, x, alpha, beta)
    assert got.dtype == np.float32
    assert_allclose(got, DEFINITIONS[name](x.astype(float), alpha, beta), 1e-6)
