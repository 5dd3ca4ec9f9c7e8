"""Batch and group normalisation, with their statistics computed, saved or given."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import primforge as pf
from primforge.bench import reference
from tests.support.compare import (
    Call,
    Operand,
    assert_matches,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.layers import LAYOUTS
from tests.support.strategies import cases, thinned
from tests.support.vision_strategies import batch_norms, group_norms

KEYWORDS = {"batch_norm": {}, "group_norm": {"groups": 3}}
either_norm = pytest.mark.parametrize("name", KEYWORDS)


def normalize(name, src, **more):
    return getattr(pf, name)(src, **KEYWORDS[name], **more)


@cases(10, batch_norms(["f32"], odds=0, fills=["normal", "normal", "special"]))
def test_batch_norm_of_f32_in_any_layout(call):
    check(call)


@cases(10, batch_norms(odds=3))
def test_batch_norm_with_types_and_attributes(call):
    check(call)


@cases(10, group_norms(["f32"], odds=0, fills=["normal", "normal", "special"]))
def test_group_norm_of_f32_in_any_layout(call):
    check(call)


@cases(10, group_norms(odds=3))
def test_group_norm_with_types_and_attributes(call):
    check(call)


@either_norm
@pytest.mark.parametrize("layout", thinned(LAYOUTS))
def test_bits_do_not_depend_on_threads(name, layout):
    src = Operand((2, 18, 67, 71), fill="positive", placement=LAYOUTS[layout](4))
    check_on_any_threads(Call(name, {"src": src, **KEYWORDS[name]}))


@either_norm
@pytest.mark.parametrize(
    ("shape", "layout"), [((5, 6), "ab"), ((2, 24, 5, 7), "nhwc"), ((2, 3, 40_001), "abc")]
)
def test_saved_statistics(name, shape, layout):
    src = sample(shape, "f32", "positive")
    saved = normalize(name, pf.reorder(src, layout=layout), save=True)
    mean, variance = getattr(reference, f"{name}_statistics")(src, **KEYWORDS[name])
    assert_matches(saved.dst, getattr(reference, name)(src, **KEYWORDS[name]))
    assert_matches(saved.mean, mean)
    assert_matches(saved.variance, variance)
    again = normalize(name, src, mean=saved.mean, variance=saved.variance)
    fixed = {"mean": saved.mean, "variance": saved.variance, **KEYWORDS[name]}
    assert_matches(again, getattr(reference, name)(src, **fixed))


@either_norm
def test_a_small_spread_around_a_large_mean(name):
    signs = np.resize(np.float32([1, -1]), (2, 6, 8, 16))
    assert_allclose(normalize(name, 50_000 + 2 * signs), signs / np.sqrt(1 + 1e-5 / 4), 1e-6)


@either_norm
def test_in_place(name):
    src = sample((2, 6, 8, 16), "f32", "normal")
    wanted = normalize(name, src)
    assert_same(normalize(name, src, out=src), wanted)


def test_a_residual_block_ends_in_one_call():
    src, residual = (Operand((2, 20, 5, 7), fill="normal", seed=seed) for seed in (0, 1))
    arguments = {name: Operand((20,), fill="positive") for name in ("scale", "mean", "variance")}
    arguments["post_ops"] = [reference.Binary("add", residual), reference.Eltwise("relu")]
    check(Call("batch_norm", {"src": src, **arguments}))
