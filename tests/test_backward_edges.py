"""Backward passes where generated cases do not go: vast masks, padding, and nothing at all."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import primforge as pf

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def cell(hidden):
    return [[{"layer": normal(hidden, 3), "iter": normal(hidden, hidden)}]]


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_a_row_that_a_finite_mask_covers_attends_evenly(low):
    query, key, value = normal(1, 1, 2, 4), normal(1, 1, 4, 4), normal(1, 1, 4, 4)
    mask = np.array([[low] * 4, [-np.inf] * 4], np.float32)
    grads = pf.attention_backward(np.ones_like(query), query, key, value, mask)
    assert_array_equal(grads.value, 0.25)
    assert_array_equal(grads.query[0, 0, 1], 0)


def test_masked_queries_and_keys_may_hold_anything():
    given = normal(1, 1, 2, 4), normal(1, 1, 2, 4), normal(1, 1, 4, 4), normal(1, 1, 4, 4)
    mask = np.array([[0, 0, -np.inf, -np.inf], [-np.inf] * 4], np.float32)
    expected = pf.attention_backward(*given, mask)
    _, query, key, _ = given
    query[0, 0, 1], key[0, 0, 2], key[0, 0, 3] = np.nan, np.nan, np.inf
    found = pf.attention_backward(*given, mask)
    for name in ("query", "key", "value"):
        assert_array_equal(getattr(found, name), getattr(expected, name))
    key[0, 0, 0, 0] = np.nan
    assert np.isnan(pf.attention_backward(*given, mask).query[0, 0, 0]).all()


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 2, 0)])
def test_the_norm_of_nothing_has_gradients_of_zero(shape):
    x, scale = normal(*shape), normal(2)
    assert_array_equal(pf.batch_norm_backward(x, x, scale).scale, [0, 0])
    assert_array_equal(pf.group_norm_backward(x, x, 1, scale).scale, [0, 0])


@pytest.mark.parametrize("dtype", ["s8", "f8_e4m3"])
def test_a_coarse_saved_result_is_not_trusted(dtype):
    x = np.array([0.3, 9], np.float32)
    saved = pf.eltwise(x, "exp", dtype=dtype)
    assert_allclose(pf.eltwise_backward(x, x, "exp", saved=saved).src, x * np.exp(x), 1e-6)


def test_a_workspace_too_narrow_for_its_window_is_not_trusted():
    x = np.eye(1, 600, 500, dtype=np.float32)[None]
    saved = pf.pooling(x, "max", 600, save=True, dtype={"workspace": "u8"})
    assert_array_equal(pf.pooling_backward(saved.dst, x, "max", 600, saved=saved).src, x)


def test_a_network_without_a_state_has_a_gradient_of_zero():
    grads = pf.rnn_backward(normal(2, 2, 0), normal(2, 2, 3), "rnn", cell(0))
    assert_array_equal(grads.src, np.zeros((2, 2, 3)))


def test_a_networks_weights_may_be_the_only_out_and_its_workspace_coarse():
    x, weights, out = normal(1, 2, 3), cell(2), cell(2)
    saved = {"workspace": np.zeros((1, 1, 2, 4), np.int8)}
    pf.rnn_backward(x[..., :2], x, "rnn", weights, saved=saved, wrt="weights", out=out)
    gates = x[0, :, :2] / np.cosh(x[0] @ weights[0][0]["layer"].T) ** 2
    assert_allclose(out[0][0]["layer"], gates.T @ x[0], 1e-4, 1e-6)
