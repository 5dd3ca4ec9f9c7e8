"""Convolution and deconvolution. Whole-number data makes the check exact, so a lost tap shows."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import primforge as pf
from primforge.bench import reference
from tests.support.compare import (
    CONFIGURATIONS,
    ENGINE,
    assert_matches,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.guarded import check_guarded
from tests.support.layers import LAYERS, NUMBERS, WINOGRAD_LAYERS, Layer
from tests.support.strategies import cases, thinned
from tests.support.vision_strategies import convolutions, deconvolutions, winograd_convolutions

STYLES = ["function", "class", "class"]
FLOATS, BYTES = ["f32", "f32", "f64", "bf16", "f16"], ["u8", "s8"]
LAYOUTS = [("last", "last"), ("plain", "plain"), ("blocked", "blocked")]
MIXED_LAYOUTS = [("plain", "last"), ("last", "blocked"), ("blocked", "plain")]
RESIDUAL = [reference.Sum(0.5), reference.Eltwise("abs")]
VAST = 2**31 - 1

on_the_cpu = pytest.mark.skipif(ENGINE != "cpu", reason="it is about the CPU's schedules")


def turn(choices, number):
    return choices[number % len(choices)]


def check_at_both_ends(call):
    """Returns the names of the kernels that ran."""
    ends = [True, False] if ENGINE == "cpu" else [True]
    return set().union(*(check_guarded(call, call.configuration, at_end) for at_end in ends))


@cases(20, convolutions(["f32"], odds=0, styles=STYLES))
def test_f32_in_any_layout(call):
    check(call)


@cases(15, convolutions(odds=3, styles=STYLES))
def test_types_and_attributes(call):
    check(call)


@cases(10, convolutions(BYTES, odds=2, fills=["bits"], styles=STYLES))
def test_bytes_of_full_range(call):
    check(call)


@cases(8, convolutions(FLOATS, odds=0, fills=["special", "normal"], styles=STYLES))
def test_rounding_and_special_values(call):
    check(call)


@cases(15, deconvolutions(["f32"], odds=0, fills=["small", "small", "special"], styles=STYLES))
def test_deconvolution_of_f32(call):
    check(call)


@cases(12, deconvolutions([*BYTES * 2, *FLOATS], odds=3, styles=STYLES))
def test_deconvolution_with_types_and_attributes(call):
    check(call)


# Every layer in every way would take minutes, so each meets another part of the ways.
@pytest.mark.parametrize(
    ("name", "way"), thinned((name, way) for name in LAYERS for way in range(3))
)
def test_layers_in_f32(name, way):
    number = list(LAYERS).index(name)
    options = {
        "layouts": turn(MIXED_LAYOUTS, number) if way == 2 and number % 2 else LAYOUTS[way],
        "role": "fixed" if way == 1 + number % 2 else "constant",
        "configuration": turn(CONFIGURATIONS, way * (number + 1)),
        "post_ops": RESIDUAL * (way == number % 3),
    }
    check_at_both_ends(LAYERS[name].call(**options))
    check_on_any_threads(LAYERS[name].call(**options, fill="normal"))


@pytest.mark.parametrize(
    ("name", "kind"),
    thinned(
        (name, turn(list(NUMBERS), number + step))
        for number, name in enumerate(LAYERS)
        for step in (0, 3)
    ),
)
def test_layers_in_other_types(name, kind):
    number = list(LAYERS).index(name) // 2 + list(NUMBERS).index(kind)
    call = LAYERS[name].call(
        turn([LAYOUTS[0], *LAYOUTS], number),
        turn(["constant", "constant", "fixed"], number),
        NUMBERS[kind],
        configuration=turn([CONFIGURATIONS[0], *CONFIGURATIONS[:-1:2]], number),
    )
    check_at_both_ends(call)


@on_the_cpu
@pytest.mark.parametrize(("way", "name"), thinned(enumerate(WINOGRAD_LAYERS)))
def test_winograd(way, name):
    """test_bounds.py runs one of these on the other instruction sets."""
    role, post_ops = "fixed" if way == 1 else "constant", RESIDUAL * (way == 2)
    call = WINOGRAD_LAYERS[name].call(LAYOUTS[way], role, fill="normal", post_ops=post_ops)
    assert "winograd" in check_at_both_ends(call)
    check_on_any_threads(call)


@on_the_cpu
@cases(8, winograd_convolutions(odds=4, styles=STYLES))
def test_winograd_with_types_and_attributes(call):
    check(call)


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.int64, 3), (np.uint64, 3), (ml_dtypes.float8_e8m0fnu, 2.0**-126)]
)
def test_winograd_pads_with_zero_whatever_the_type_of_the_source(dtype, value):
    src = np.full((1, 24, 24, 32), value).astype(dtype).transpose(0, 3, 1, 2)
    weights = np.full((32, 32, 3, 3), 2.0**64, np.float32)
    got = pf.convolution(src, weights, padding=1, algorithm="winograd", dtype="f32")
    taps = np.array([2, *[3] * 22, 2])
    expected = np.outer(taps, taps) * 32 * value * 2.0**64
    assert abs(got - expected).max() < 1e-5 * expected.max()


def test_permitting_winograd_leaves_integers_exact():
    check(WINOGRAD_LAYERS["whole_tiles"].call(numbers=NUMBERS["u8"]))


@on_the_cpu
@pytest.mark.parametrize("layouts", LAYOUTS[:2], ids=str)
def test_a_large_image_on_any_threads(layouts):
    check_on_any_threads(Layer((1, 3, 210, 330), 8, 3, padding=1).call(layouts, fill="normal"))


@pytest.mark.parametrize("name", thinned(["whole_vectors", "first", "depthwise", "groups_of_4"]))
def test_special_values_reach_only_the_results_that_depend_on_them(name):
    layer = LAYERS[name]
    keywords = {"strides": layer.strides, "padding": layer.padding, "groups": layer.groups}
    src, weights = (sample(layer.call().arguments[each].shape) for each in ("src", "weights"))
    src[-1, -1, 0, -1], weights[0, 0, 0, 0], weights[-1, -1, -1, -1] = np.nan, np.inf, -np.inf
    expected = reference.convolution(src, weights, **keywords)
    assert np.isfinite(expected.values[0, 0, 0]).all()
    assert_matches(pf.Convolution(pf.Desc.of(src), weights, **keywords)(src), expected)


@pytest.mark.parametrize(
    ("src", "weights", "result"),
    [
        ((0, 3, 5), (4, 3, 2), (0, 4, 6)),
        ((2, 0, 5), (4, 0, 2), (2, 4, 6)),
        ((2, 3, 5), (0, 3, 2), (2, 0, 6)),
        ((2, 3, 0), (4, 3, 2), (2, 4, 1)),
    ],
)
def test_a_sum_of_nothing_leaves_the_bias(src, weights, result):
    bias = sample(weights[:1])
    got = pf.convolution(sample(src), sample(weights), bias, padding=1)
    assert_same(got, np.broadcast_to(bias[:, None], result))


@pytest.mark.parametrize("layout", thinned(["plain", "last"]))
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    ("strides", "padding", "dilation"), [(VAST, VAST, 1), (1, VAST, VAST), (VAST, 0, 1)]
)
def test_vast_steps_cost_no_memory_and_do_not_overflow(strides, padding, dilation, groups, layout):
    layer = Layer((2, 16, 4, 5), 16, 3, strides, padding, dilation, groups)
    check_at_both_ends(layer.call((layout, layout)))


def test_padding_may_be_an_array_of_pairs():
    src, weights, pairs = sample((1, 2, 3, 3)), sample((4, 2, 1, 1)), [(1, 2), (0, 1)]
    expected = pf.convolution(src, weights, padding=pairs)
    assert_same(pf.convolution(src, weights, padding=np.array(pairs)), expected)


def test_out_may_be_the_source():
    src, weights = sample((1, 16, 9, 9)), sample((16, 16, 3, 3))
    expected = reference.convolution(src, weights, padding=1)
    assert_matches(pf.convolution(src, weights, padding=1, out=src), expected)


def test_layouts_left_open_are_chosen_and_weights_can_be_shared():
    src, weights = sample((2, 24, 9, 9)), sample((40, 24, 3, 3))
    described = [pf.Desc(each.shape, "f32", "any") for each in (src, weights)]
    layer = pf.Convolution(*described, layout="any")
    chosen = [
        pf.reorder(each, layout=layer.desc(name))
        for name, each in {"src": src, "weights": weights}.items()
    ]
    result = layer(*chosen)
    assert result.desc == layer.desc("dst")
    assert_matches(result, reference.convolution(src, weights))


def test_a_result_lies_as_its_source_does():
    src, weights = sample((2, 5, 6, 7)), sample((5, 5, 3, 3))
    for function in (pf.convolution, pf.deconvolution):
        assert function(src, weights).flags.c_contiguous
        result = function(pf.reorder(src, layout="nhwc"), weights)
        assert result.transpose(0, 2, 3, 1).flags.c_contiguous


def test_64_bit_products_are_exact():
    got = pf.convolution(np.int64([[[2**31 + 1, 3, -1]]]), np.int64([[[2**31 + 1, -7]]]))
    assert got.tolist() == [[[(2**31 + 1) ** 2 - 21, 3 * (2**31 + 1) + 7]]]


def test_signed_bytes_of_1_are_not_halved_away():
    got = pf.convolution(np.ones((2, 3, 9, 10), np.int8), np.ones((8, 3, 5, 5), np.int8))
    assert_same(got, np.full((2, 8, 5, 6), 3 * 25, np.int32))


def test_a_signed_source_is_not_compensated_for_in_its_padding():
    src, weights = np.full((1, 1, 32, 64), -3, np.int8), np.ones((1, 1, 2, 4), np.int8)
    got = pf.convolution(src, weights, strides=(2, 1), padding=[(0, 0), (1, 2)])
    columns_inside = np.int32([3, *[4] * 61, 3, 2])
    assert_same(got, np.broadcast_to(-3 * 2 * columns_inside, (1, 1, 16, 64)))


def test_a_zero_point_at_the_borders_of_groups_with_a_bf16_bias():
    src, weights = np.full((1, 8, 3, 3), 5, np.int8), np.ones((6, 4, 3, 3), np.int8)
    bias, taps = np.full(6, 0.5, ml_dtypes.bfloat16), np.float32([[4, 6, 4], [6, 9, 6], [4, 6, 4]])
    got = pf.convolution(src, weights, bias, padding=1, groups=2, src_zero_point=7)
    assert_same(got, np.broadcast_to((5 - 7) * 4 * taps + 0.5, (1, 6, 3, 3)))


def test_windows_that_all_step_over_the_only_pixel():
    src, weights = np.ones((4, 64, 1, 1), np.float32), np.ones((1, 64, 125, 1), np.float32)
    got = pf.convolution(src, weights, np.float32([0.5]), strides=2, padding=63)
    assert_same(got, np.full((4, 1, 2, 64), 0.5, np.float32))


def test_a_product_saturates_only_after_the_sum_post_op():
    src, out = np.int8([[[[65, -65, 65]]]]), np.int8([[[[-10, 10, 5]]]])
    pf.convolution(src, np.int8([[[[2]]]]), out=out, post_ops=[pf.post.sum()])
    assert_array_equal(out, [[[[130 - 10, -130 + 10, 127]]]])
