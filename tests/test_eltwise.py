"""Activations as a primitive. Their accuracy in ulps is tested with the maths."""

import numpy as np
import pytest

import primforge as pf
from primforge.bench import reference
from tests.support.compare import assert_matches, assert_same, check, check_on_any_threads, sample
from tests.support.strategies import INTEGERS, PARAMETERS, cases, eltwises, large_shapes, thinned

POINTS = np.float32([*np.linspace(-12, 12, 97), -200, 200, 1e-30, -np.inf, np.inf, np.nan])


@cases(45, eltwises())
def test_types_layouts_and_attributes(call):
    check(call)


@cases(4, eltwises(["f32", "bf16"], shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


@pytest.mark.parametrize("algorithm", thinned(reference.ACTIVATIONS))
def test_each_algorithm_with_and_without_parameters(algorithm):
    for parameters in [(), *PARAMETERS.get(algorithm, [])[:2]]:
        expected = reference.eltwise(POINTS, algorithm, *parameters)
        assert_matches(pf.eltwise(POINTS, algorithm, *parameters), expected)


@pytest.mark.parametrize("dtype", thinned(INTEGERS))
def test_integers_keep_every_bit(dtype):
    src = sample((301,), dtype, "bits")
    for algorithm, *parameters in [("abs",), ("clip", -3.0, 2.0**40)]:
        expected = reference.eltwise(src, algorithm, *parameters)
        assert_matches(pf.eltwise(src, algorithm, *parameters), expected)


def test_a_value_does_not_depend_on_its_place_in_a_vector(configuration):
    src = sample((131,), "f32", "normal")
    whole = pf.eltwise(src, "gelu_tanh")
    for first in (1, 7, 128):
        assert_same(pf.eltwise(src[first:], "gelu_tanh"), whole[first:])


def test_in_place_each_element_is_changed_once(configuration):
    for size in (1, 15, 17, 131, 100_003):
        src = sample((size,))
        wanted = 2 * src + 1
        assert pf.eltwise(src, "linear", 2.0, 1.0, out=src) is src
        assert_same(src, wanted)


def test_zero_is_accepted_for_a_parameter_that_an_algorithm_lacks():
    assert_same(pf.eltwise(POINTS, "abs", 0.0, 0), abs(POINTS))
