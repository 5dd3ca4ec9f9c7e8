"""Convolutions that go to cuDNN. Whole-number data makes the checks exact."""

import numpy as np
import pytest

import primforge as pf
from primforge.api import dispatch
from primforge.bench import reference
from primforge.bench.reference import backward
from primforge.schedule.gpu import library_windows, window_phases
from tests.support.compare import assert_matches, post_op
from tests.support.convolution_cases import RELU, Case, launches

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


PADDED = {"padding": 1}
CASES = {
    "f16": Case((3, 32, 13, 11), (48, 32, 3, 3), PADDED),
    "bf16_strided": Case((2, 16, 14, 15), (24, 16, 3, 3), {"strides": 2, "padding": 1}, "bf16"),
    "tf32": Case((2, 20, 9, 12), (28, 20, 3, 2), {"dilation": (2, 1), "padding": 2}, "f32"),
    "tf32_planar": Case((2, 19, 9, 12), (21, 19, 3, 3), PADDED, "f32", is_last=False),
    "planar": Case((2, 16, 10, 12), (32, 16, 3, 3), PADDED, is_last=False),
    "first": Case((2, 3, 29, 37), (64, 3, 7, 7), {"strides": 2, "padding": 3}),
    "ragged": Case((2, 17, 9, 23), (13, 17, 3, 5), {"padding": ((0, 2), (3, 1))}),
    "pointwise_strided": Case((2, 32, 10, 14), (48, 32, 1, 1), {"strides": 2}),
    "line": Case((2, 24, 131), (40, 24, 5), {"padding": 2, "strides": 3}),
    "volume": Case((1, 16, 5, 6, 7), (24, 16, 3, 3, 3), {"strides": (2, 1, 1), "padding": 1}),
    "groups": Case((2, 64, 9, 9), (96, 16, 3, 3), {"padding": 1, "groups": 4}),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def _even_if_small(monkeypatch):
    monkeypatch.setattr(library_windows, "_FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(window_phases, "_FEWEST_PRODUCTS", 1)
    dispatch.reset()
    yield
    dispatch.reset()


def library_launches(primitive):
    return launches(primitive, "library_convolution")


@each_case
def test_forward_with_a_bias_and_a_relu(device, case):
    assert library_launches(case.check_forward(device)) == 1


@each_case
def test_both_gradients(device, case):
    assert library_launches(case.check_backward(device)) == 2


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("count", [1, 4])
def test_a_deconvolution_runs_in_phases_if_it_has_a_bias(device, groups, count):
    case = Case((2, 32, 7, 9), (32, 24, 3, 3), {"strides": 2, "padding": 1, "output_padding": 1})
    (src, weights, bias), there = case.tensors(device, case.src, case.weights, (24 * groups,))
    options = {**case.windows, "groups": groups}
    bias = bias if count > 1 else None
    layer = pf.Deconvolution(pf.Desc.of(there[0]), weights, bias, **options, engine=device)
    assert library_launches(layer) == count, layer.explain()
    assert_matches(layer(there[0]).numpy(), reference.deconvolution(src, weights, bias, **options))


@pytest.mark.parametrize("name", ["f16", "tf32", "planar"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_residual_and_a_nan_pass_through_the_relu(device, name, in_place):
    case = CASES[name]
    shapes = case.src, case.weights, case.weights[:1], case.result_shape()
    (src, weights, bias, residual), _ = case.tensors(device, *shapes)
    src[1, 2, 3, 4], src[0, 0, 0, 0], residual[0, 5, 6, 7] = np.nan, np.inf, np.nan
    added = case.placed(residual, device)
    step = pf.post.sum() if in_place else pf.post.binary("add", added)
    got = pf.convolution(
        case.placed(src, device), weights, bias, **case.options,
        post_ops=[step, post_op(RELU)], out=added if in_place else None,
    )  # fmt: skip
    steps = [reference.Binary("add", residual), RELU]
    expected = reference.convolution(src, weights, bias, **case.windows, post_ops=steps)
    assert_matches(got.numpy(), expected)


@pytest.mark.parametrize("name", ["f16", "bf16_strided", "ragged", "pointwise_strided", "groups"])
def test_an_infinity_makes_no_nan_where_its_tap_misses(device, name):
    case = CASES[name]
    (src, weights), (there, _) = case.tensors(device, case.src, case.weights)
    weights.flat[0], weights.flat[-1] = np.inf, -np.inf
    expected = reference.convolution(src, weights, **case.windows)
    assert_matches(pf.convolution(there, weights, **case.windows).numpy(), expected)
    case.check_backward(device, with_infinities=True)


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_nan_stays_in_its_group(device, width):
    case = Case((2, 8 * width, 9, 9), (8 * width, width, 3, 3), {"padding": 1, "groups": 8})
    given, _ = case.tensors(device, case.src, case.src, case.weights)
    for image in given[:2]:
        image[0, 1, 0, 0], image[1, -1, 4, 5] = np.nan, np.inf
    given[2][2 * width, 0, 0, 0] = np.inf
    there = [case.placed(each, device) for each in given]
    got = pf.convolution(*there[1:], **case.windows)
    assert_matches(got.numpy(), reference.convolution(*given[1:], **case.windows))
    got = pf.convolution_backward(*there, **case.windows)
    for field, expected in backward.convolution(*given, **case.windows).items():
        assert_matches(getattr(got, field).numpy(), expected)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("steps", [[], [RELU]])
@pytest.mark.parametrize("weights", [(64, 256, 1, 1), (32, 8, 3, 3), (64, 3, 7, 7)])
def test_no_plan_is_used_that_loses_an_infinity_or_a_nan(device, weights, steps, dtype):
    """Some of the library's fastest do: those for few channels, and those for 1 x 1."""
    case = Case((8, weights[1], 14, 14), weights, {}, dtype)
    (src, weights, bias), (there, *_) = case.tensors(device, case.src, weights, weights[:1])
    weights[3:6, 1, 0, 0] = -np.inf, np.inf, np.nan
    options = {"post_ops": list(map(post_op, steps)), "engine": device}
    layer = pf.Convolution(pf.Desc.of(there), weights, bias, **options)
    assert library_launches(layer) == 1, layer.explain()
    assert_matches(layer(there).numpy(), reference.convolution(src, weights, bias, post_ops=steps))


@pytest.mark.parametrize("is_last", [True, False])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_window_of_one_pixel_is_a_matrix_product(device, dtype, is_last):
    case = Case((4, 64, 12, 10), (96, 64, 1, 1), {}, dtype, is_last)
    assert launches(case.check_backward(device), "library_product") == 1 + is_last
    assert launches(case.check_forward(device), "library_product") == (dtype == "f32")


def test_any_other_epilogue_has_the_unrounded_sums(device):
    case = CASES["f16"]
    (src, weights), there = case.tensors(device, case.src, case.weights, fill="varied")
    options = {**case.windows, "src_scale": 16.0, "dtype": "s32"}
    layer = pf.Convolution(pf.Desc.of(there[0]), weights, **options, engine=device)
    assert library_launches(layer) == 1, layer.explain()
    assert_matches(layer(there[0]).numpy(), reference.convolution(src, weights, **options))


@pytest.mark.parametrize("name", ["f16", "ragged", "planar"])
def test_signed_bytes_are_summed_exactly(device, name):
    case, random = CASES[name], np.random.default_rng(0)
    src, weights = (random.integers(-128, 128, each, np.int8) for each in case[:2])
    src[0], weights[0] = -127, -127
    there, options = case.placed(src, device), {**case.windows, "dtype": "s32"}
    layer = pf.Convolution(pf.Desc.of(there), weights, **options, engine=device)
    assert library_launches(layer) == 1, layer.explain()
    assert_matches(layer(there).numpy(), reference.convolution(src, weights, **options))


def test_f32_is_not_rounded_to_tf32_unasked(device):
    src, weights = np.full((4, 64, 16, 16), 1 + 2.0**-15, "f"), np.ones((64, 64, 1, 2), "f")
    there = CASES["tf32"].placed(src, device)
    layer = pf.Convolution(pf.Desc.of(there), weights, engine=device)
    assert (layer(there).numpy() == 128 + 2.0**-8).all()


@pytest.mark.parametrize("name", ["f16", "tf32_planar"])
def test_gradients_repeat_bit_for_bit(device, name):
    case, shape = CASES[name], (16, 32, 40, 40)
    _, there = case.tensors(device, shape, shape, (32, 32, 3, 3), fill="normal")
    runs = [pf.convolution_backward(*there, **case.options) for _ in range(4)]
    assert len({each.src.numpy().tobytes() + each.weights.numpy().tobytes() for each in runs}) == 1


def test_windows_that_crop_stay_on_our_own_kernel(device):
    case, options = CASES["f16"], {"padding": ((1, -2), (-1, 0))}
    (src, weights), there = case.tensors(device, case.src, case.weights)
    layer = pf.Convolution(pf.Desc.of(there[0]), weights, **options, engine=device)
    assert layer.implementation.endswith("implicit_product")
    assert_matches(layer(there[0]).numpy(), reference.convolution(src, weights, **options))
