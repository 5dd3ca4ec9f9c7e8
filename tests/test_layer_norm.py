"""Layer and RMS normalisation, with their statistics computed, saved or given."""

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
from tests.support.strategies import SIZES, cases, large_shapes, layer_norms, thinned


@cases(15, layer_norms(["f32"], odds=0, fills=["normal", "normal", "special"]))
def test_f32_in_any_layout(call):
    check(call)


@cases(30, layer_norms(odds=3))
def test_types_and_attributes(call):
    check(call)


@cases(6, layer_norms(["f32"], odds=0, shapes=large_shapes))
def test_bits_do_not_depend_on_threads(call):
    check_on_any_threads(call)


def test_every_length_of_tail(configuration):
    for size in thinned([*SIZES, 1025]):
        arguments = {
            "src": Operand((11, size), fill="positive"),
            "scale": Operand((size,), fill="normal"),
            "shift": Operand((size,)),
            "out": Operand((11, size)),
        }
        check(Call("layer_norm", arguments, configuration))


@pytest.mark.parametrize("shape", [(37,), (2, 5, 70), (0, 4), (2, 90_001)])
@pytest.mark.parametrize("rms", [False, True])
def test_saved_statistics(shape, rms):
    src = sample(shape, "f32", "positive")
    saved = pf.layer_norm(src, rms=rms, save=True)
    mean, variance = reference.layer_norm_statistics(src, rms=rms)
    assert_matches(saved.dst, reference.layer_norm(src, rms=rms))
    assert_matches(saved.variance, variance)
    if rms:
        assert not hasattr(saved, "mean")
    else:
        assert_matches(saved.mean, mean)


def test_saved_statistics_given_back_reproduce_the_result():
    src = sample((9, 50), "f32", "normal")
    saved = pf.layer_norm(src, save=True)
    again = pf.layer_norm(src, mean=saved.mean, variance=saved.variance)
    assert_allclose(again, saved.dst, rtol=4e-7)


def test_each_saved_field_has_its_own_type_and_place():
    src, means = sample((6, 32)), np.full((6, 2), -7, np.float32)
    column = means[:, 1]
    saved = pf.layer_norm(
        src, save=True, out={"mean": column}, dtype={"dst": "f16"}, layout={"dst": "ba"}
    )
    assert saved.mean is column
    assert_same(means, np.stack([np.full(6, -7, np.float32), src.mean(1)], axis=1))
    assert saved.dst.flags.f_contiguous
    assert_matches(saved.dst, reference.layer_norm(src, dtype="f16"))


def test_a_constant_row_becomes_its_shift(configuration):
    for size in (1, 7, 49, 768):
        src, shift = np.full((3, size), 1000, np.float32), sample((size,))
        assert_same(pf.layer_norm(src, shift=shift), np.tile(shift, (3, 1)))


def test_in_place():
    src = sample((37, 131), "f32", "normal")
    wanted = pf.layer_norm(src)
    assert_same(pf.layer_norm(src, out=src), wanted)
