"""Chains of post-ops after every primitive, and post-ops written in Python."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primforge as pf
from primforge.bench import reference
from tests.support.catalogue import PRIMITIVES, cases_of_each_primitive
from tests.support.compare import Blocked, Call, Operand, assert_matches, assert_same, check, sample
from tests.support.strategies import thinned


@cases_of_each_primitive(8)
def test_chains(name, data):
    check(data.draw(PRIMITIVES[name](post_ops=2)))


def test_post_ops_follow_their_order_and_precede_the_result_scale():
    steps = [pf.post.binary("add", np.float32(3)), pf.post.eltwise("square")]
    keywords = {"dtype": "s8", "dst_scale": 0.5, "dst_zero_point": -10}
    assert pf.reorder(np.float32([1, 2]), post_ops=steps, **keywords).tolist() == [22, 40]
    assert pf.reorder(np.float32([1, 2]), post_ops=steps[::-1], **keywords).tolist() == [-2, 4]


def test_values_between_post_ops_are_not_rounded_to_the_result_type():
    steps = [pf.post.eltwise("linear", 100.25, 0.0), pf.post.binary("div", np.float32(100.25))]
    assert pf.reorder(np.int8([7, -100]), dtype="s8", post_ops=steps).tolist() == [7, -100]


def test_padding_stays_zero_after_a_post_op_that_moves_zero():
    out = Operand((5, 3), placement=Blocked((0, 1), ((0, 4), (1, 8))))
    arguments = {"out": out, "post_ops": [reference.Eltwise("exp")], "dst_zero_point": 3}
    check(Call("reorder", {"src": Operand((5, 3), placement=out.placement), **arguments}))
    check(Call("matmul", {"src": Operand((5, 2)), "weights": Operand((2, 3)), **arguments}))


def test_sum_can_read_out_as_another_type():
    out = np.uint8([200, 5, 255])
    pf.reorder(np.float32([100, 1, 1]), out=out, post_ops=[pf.post.sum(dtype="s8")])
    assert out.tolist() == [44, 6, 0]


def test_two_sums_both_read_what_out_held_before():
    out = np.float32([1, 2])
    pf.reorder(np.float32([10, 20]), out=out, post_ops=[pf.post.sum(), pf.post.sum(2.0, 1)])
    assert out.tolist() == [11, 24]


def test_an_operand_may_be_out_itself():
    src, weights, out = sample((70, 600)), sample((600, 70)), sample((70, 70))
    wanted = src @ weights * out + out.T
    steps = [pf.post.binary("mul", out), pf.post.binary("add", out.T)]
    assert_same(pf.matmul(src, weights, out=out, post_ops=steps), wanted)


def test_integer_post_ops_are_exact():
    out = np.int64([2**60, 5])
    steps = [pf.post.binary("add", np.int64([1, -(2**60)])), pf.post.sum(), pf.post.eltwise("relu")]
    pf.reorder(np.int64([2**53, 1]), out=out, post_ops=steps)
    assert out.tolist() == [2**60 + 2**53 + 1, 0]


class NumpyMath:
    """`pf.math` over arrays."""

    erf = staticmethod(np.vectorize(math.erf))

    @staticmethod
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def __getattr__(self, name):
        return getattr(np, name)


FORMULAS = {
    "arithmetic": lambda m, x, y: (2 - x) * y / 4 + -x + 1 / y + abs(x),
    "powers": lambda m, x, y: x**2 + y**x + 2**x + m.pow(y, 0.5),
    "exponentials": lambda m, x, y: m.exp(x) + m.expm1(y) + m.log(y) + m.log1p(y) + m.sqrt(y),
    "squashing": lambda m, x, y: m.tanh(x) + 2 * m.erf(x) + 4 * m.sigmoid(x),
    "rounding": lambda m, x, y: m.floor(x) + 16 * m.round(x) + m.abs(x),
    "limits": lambda m, x, y: m.minimum(x, y) + 2 * m.maximum(x, 0.5) + 4 * m.clip(x, -1, y),
    "logic": lambda m, x, y: m.where((x > 0) & ~(x >= y) | (x == -1), x, y),
    "truth": lambda m, x, y: (x < y) * x + (x <= 0) * y + m.where(m.isnan(x) | (x != 1), 0, 8),
    "constant": lambda m, x, y: 2.5,
    "operand": lambda m, x, y: y,
}


@pytest.mark.parametrize("name", thinned(FORMULAS))
def test_custom_formulas(name):
    formula = FORMULAS[name]
    x, y = sample((9, 37), "f64") / 2, sample((37,), "f64", "positive")
    got = pf.reorder(x, post_ops=[pf.post.custom(lambda *both: formula(pf.math, *both), y)])
    assert_allclose(got, np.broadcast_to(formula(NumpyMath(), x, y), x.shape), 0, 1e-13)


@pytest.mark.parametrize(("algorithm", "parameters"), [("gelu_erf", ()), ("elu", (0.5,))])
def test_activations_are_in_math_by_name(algorithm, parameters):
    src = sample((70,), "f32", "normal")
    step = pf.post.custom(lambda x: getattr(pf.math, algorithm)(x, *parameters))
    assert_matches(pf.reorder(src, post_ops=[step]), reference.eltwise(src, algorithm, *parameters))


def test_a_custom_post_op_sees_the_current_value_of_what_it_closes_over():
    src, factor = sample((20,)), 1

    def scaled(x):
        return x * factor

    for factor in (2, 3):
        assert_same(pf.reorder(src, post_ops=[pf.post.custom(scaled)]), src * factor)


def test_calls_that_differ_only_in_a_number_are_not_confused():
    src = sample((20,))
    for number in (2.0, 3.0, 1.0, 0.0, 0.5):
        steps = [pf.post.eltwise("linear", number, 1.0), pf.post.binary("add", number)]
        assert_same(pf.reorder(src, post_ops=steps), src * number + 1 + number)
