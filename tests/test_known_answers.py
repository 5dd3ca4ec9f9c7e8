"""Inputs on which libraries of this kind are known to trip, with answers worked out by hand."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import primforge as pf
from tests.support.compare import ENGINE, assert_same, sample, threads

INF, NAN = np.inf, np.nan


def across_lanes(values, dtype=np.float32):
    """The values over and over, so that each meets whole vectors and a tail."""
    return np.resize(np.array(values, dtype), 83)


@pytest.mark.parametrize("channels", [1, 3, 20])
def test_an_image_is_quantized_by_channel_and_turned_channels_last(configuration, channels):
    image = sample((2, channels, 57, 59), "f32", "normal")
    scale = np.float32(2.0 ** -(4 + np.arange(channels) % 4)).reshape(1, -1, 1, 1)
    got = pf.reorder(image, dtype="s8", layout="nhwc", dst_scale=scale)
    assert_same(got, np.rint(image / scale).clip(-128, 127).astype(np.int8))
    assert np.moveaxis(got, 1, -1).flags.c_contiguous


@pytest.mark.parametrize("shape", [(1, 4), (4,), (2, 1), (2, 4)])
def test_zero_points_vary_along_any_axes(shape):
    zero = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) * 30
    stored = np.full((2, 4), 50, np.uint8)
    real = pf.reorder(stored, dtype="f32", src_zero_point=zero)
    assert_array_equal(real, stored - zero)
    assert_same(pf.reorder(real, dtype="u8", dst_zero_point=zero), stored)


def test_64_bit_integers_are_moved_and_narrowed_exactly(configuration):
    given = [2**63 - 1, -(2**63), 2**53 + 1, 2**31, -(2**31) - 1, 2**24 + 1, -1]
    wide = np.tile(across_lanes(given, np.int64), (9, 1))
    assert_same(pf.reorder(wide, layout="ba"), wide)
    narrow = pf.reorder(wide, dtype="s32")
    assert_same(narrow, wide.clip(-(2**31), 2**31 - 1).astype(np.int32))
    assert_same(pf.reorder(narrow, dtype="s64"), narrow.astype(np.int64))


def test_64_bit_integers_are_added_exactly(configuration):
    assert pf.reduction(np.int64([2**60] + [1] * 82), "sum").item() == 2**60 + 82


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_the_last_tokens_are_cut_from_a_models_s64_output(dtype):
    tokens = np.arange(50_000, 50_060, dtype=np.int64).reshape(5, 12)
    got = pf.reorder(pf.asarray(tokens).subtensor((3, 4), (2, 8)), dtype=dtype)
    assert_same(got.numpy(), tokens[2:, 8:].astype(dtype))


@pytest.mark.parametrize(("channels", "block"), [(3, 8), (17, 16), (4, 4)])
def test_a_partly_filled_block_is_completed_with_zeros(configuration, channels, block):
    image = sample((1, channels, 3, 2), "f32", "positive")
    padded = np.pad(image[0].reshape(channels, 6), [(0, -channels % block), (0, 0)])
    memory = np.full(padded.size, NAN, np.float32)
    tensor = pf.Tensor(pf.Desc(image.shape, "f32", f"nChw{block}c"), memory)
    pf.reorder(image, out=tensor)
    assert_same(memory, padded.reshape(-1, block, 6).transpose(0, 2, 1).ravel())
    assert_same(tensor.numpy(), image)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
def test_floats_saturate_and_round_to_even(configuration, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    given = [high + 1.0, INF, -3e38, -INF, NAN, 0.5, 2.5, 3.5, -1.5]
    wanted = [high, high, low, low, 0, 0, 2, 4, max(low, -2)]
    assert_same(pf.reorder(across_lanes(given), dtype=dtype), across_lanes(wanted, dtype))


VIEWS = {
    "stepped": lambda x: x[:, ::3],
    "reversed": lambda x: x[::-1, ::-2],
    "transposed": lambda x: x.T,
    "repeated": lambda x: np.broadcast_to(x[:, :1], (len(x), 19)),
    "inner": lambda x: x[3:9, 1:],
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[0], 5),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_means_what_numpy_says(kind):
    view = VIEWS[kind](sample((18, 41)))
    assert_same(pf.binary(view, np.float32(3), "sub"), view - 3)
    assert_same(pf.matmul(view, view.T), view @ view.T)
    assert_same(pf.reduction(view, "sum", 0), view.sum(0))


@pytest.mark.parametrize("box", [np.s_[2:, 5:], np.s_[:3, :19], np.s_[::-2, 1:20]])
def test_a_product_fills_its_window_of_a_larger_array(configuration, box):
    src, weights = sample((3, 4)), sample((4, 19))
    whole, wanted = np.full((2, 5, 24), 99, np.float32)
    wanted[box] = src @ weights
    pf.matmul(src, weights, out=whole[box])
    assert_same(whole, wanted)


def test_an_empty_sum_of_products_still_gets_bias_and_post_ops(configuration):
    bias, out = sample((21,)), np.full((4, 21), NAN, np.float32)
    pf.matmul(sample((4, 0)), sample((0, 21)), bias, out=out, post_ops=[pf.post.eltwise("relu")])
    assert_same(out, np.tile(bias.clip(0), (4, 1)))


@pytest.mark.parametrize("shapes", [((0, 3), (3, 2)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 2))])
def test_a_product_may_be_empty(shapes):
    src, weights = map(sample, shapes)
    assert_same(pf.matmul(src, weights), src @ weights)


def test_a_layer_with_every_attribute_at_once(configuration):
    src, weights, bias = sample((3, 11, 35)), sample((1, 35, 23)), sample((23,))
    out = sample((3, 11, 23))
    wanted = 4 * np.tanh((src @ weights).astype(float) / 64 + bias - out / 4)
    steps = [pf.post.sum(-0.25), pf.post.eltwise("tanh")]
    scales = {"src_scale": 0.25, "weights_scale": 1 / 16, "dst_scale": 0.25}
    pf.matmul(src, weights, bias, out=out, post_ops=steps, **scales)
    assert_allclose(out, wanted, 1e-6)


def test_one_layer_takes_any_number_of_rows(configuration):
    weights = sample((45, 70))
    layer = pf.Matmul(pf.Desc((None, 45), "f32"), weights)
    for rows in [*range(16), 257, 1]:
        src = sample((rows, 45))
        assert_same(layer(src), src @ weights)


def test_a_gated_residual_written_in_python(configuration):
    src, weights, residual = sample((7, 9)) / 8, sample((9, 21)), sample((7, 21), "f32", "positive")
    step = pf.post.custom(lambda x, skipped: skipped + pf.math.sigmoid(x) * x, residual)
    product = (src @ weights).astype(float)
    wanted = residual + product / (1 + np.exp(-product))
    assert_allclose(pf.matmul(src, weights, post_ops=[step]), wanted, 1e-6)


@pytest.mark.parametrize(
    ("algorithm", "answers"),
    [
        ("relu", {-INF: 0, -3: 0, 2: 2, INF: INF}),
        ("gelu_erf", {-INF: 0, -1: -0.15865525, -30: 0, 1e30: 1e30, INF: INF}),
        ("soft_relu", {-INF: 0, -80: 1.804851e-35, -17: 4.139938e-8, 0: 0.6931472, 90: 90}),
        ("swish", {-INF: 0, -1000: 0, 1000: 1000, INF: INF}),
    ],
)
def test_activations_reach_their_limits(configuration, algorithm, answers):
    got = pf.eltwise(across_lanes([*answers, NAN]), algorithm)
    assert_allclose(got, across_lanes([*answers.values(), NAN]), 2e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_relu_of_integers_too_long_for_a_float(dtype):
    given = across_lanes([np.iinfo(dtype).max - 1, 2**24 + 1, -9, np.iinfo(dtype).min], dtype)
    assert_same(pf.eltwise(given, "relu"), given.clip(0))


def test_softmax_of_distant_and_masked_scores(configuration):
    scores = np.float32([[-5000, -5001], [5001, 5000], [-INF, 3], [-INF, -INF]])
    shares = [[0.7310586, 0.2689414]] * 2 + [[0, 1]]
    assert_allclose(pf.softmax(scores), [*shares, [NAN, NAN]], 1e-6)
    assert_allclose(pf.softmax(scores, inf_as_zero=True), [*shares, [0, 0]], 1e-6)


@pytest.mark.parametrize("length", [4, 100, 4096])
def test_layer_norm_of_a_small_spread_around_a_large_mean(configuration, length):
    signs = np.resize(np.float32([-1, 1]), (3, length))
    assert_allclose(pf.layer_norm(50_000 + 2 * signs), signs / np.sqrt(1 + 1e-5 / 4), 1e-6)


@pytest.mark.parametrize("axes", [0, 2, (1, 3), (0, 1, 3), (), None])
def test_sums_over_scattered_axes(axes):
    src = sample((4, 19, 5, 7))
    assert_same(pf.reduction(src, "sum", axes), np.asarray(src.sum(axes)))


def test_an_extreme_may_be_infinite(configuration):
    assert pf.reduction(across_lanes([-INF]), "max") == -INF
    assert pf.reduction(across_lanes([INF]), "min") == INF


def test_a_sum_of_more_terms_than_f32_can_count(configuration):
    tenths = np.full(2**24 + 2**22, 0.1, np.float32)
    assert_allclose(pf.reduction(tenths, "sum"), tenths.size * float(tenths[0]), 2e-6)


@pytest.mark.parametrize("engine", ["cpu", *pf.engines()], ids=repr)
def test_the_engine_may_be_named(engine):
    src, weights = sample((3, 8)), sample((8, 5))
    assert_same(pf.matmul(src, weights, engine=engine), src @ weights)
    layer = pf.Matmul(pf.Desc((None, 8), "f32"), weights, engine=engine)
    assert_same(layer(pf.asarray(src, engine=engine)).numpy(), src @ weights)


def test_a_mismatch_is_reported_with_both_sizes():
    out = np.ones((2, 3), np.float32)
    with pytest.raises(pf.InvalidArgument) as raised:
        pf.matmul(sample((2, 129)), sample((47, 3)), out=out)
    assert "129" in str(raised.value)
    assert "47" in str(raised.value)
    assert out.all()


def test_a_buffer_one_element_short_is_refused():
    with pytest.raises(pf.InvalidArgument, match="buffer"):
        pf.Tensor(pf.Desc((8, 8), "f32"), np.zeros(63, np.float32))


@pytest.mark.parametrize(("left", "dtype"), [(255, np.uint8), (-128, np.int8)])
def test_8_bit_products_do_not_saturate_on_the_way(configuration, left, dtype):
    for right in (127, -128):
        got = pf.matmul(np.full((5, 96), left, dtype), np.full((96, 19), right, np.int8))
        assert_same(got, np.full((5, 19), 96 * left * right, np.int32))


@pytest.mark.parametrize("group", [32, 3])
def test_zero_points_for_groups_of_the_summed_axis(configuration, group):
    src, weights = sample((7, 96), "u8", "bits"), sample((96, 5), "s8", "bits")
    zero = sample((96 // group, 5), "s8")
    got = pf.matmul(src, weights, dtype="f32", src_zero_point=128, weights_zero_point=zero)
    wanted = (src.astype(int) - 128) @ (weights.astype(int) - zero.repeat(group, 0))
    assert_same(got, wanted.astype(np.float32))


@pytest.mark.parametrize("dtype", ["bf16", "f16", "s32", "s8"])
def test_an_8_bit_layer_takes_a_bias_of_any_type(dtype):
    src, weights = sample((6, 50), "s8", "bits"), sample((50, 21), "s8", "bits")
    bias = sample((21,), dtype, "varied")
    scales = {"src_scale": 1 / 8, "weights_scale": 1 / 16, "dst_scale": 4.0}
    got = pf.matmul(src, weights, bias, dtype="s8", post_ops=[pf.post.eltwise("relu")], **scales)
    real = src.astype(float) @ weights / 128 + bias.astype(float)
    assert_same(got, np.rint(real / 4).clip(0, 127).astype(np.int8))


@pytest.mark.parametrize("dtype", ["s4", "u4", "f4_e2m1"])
def test_4_bit_weights_have_a_scale_for_each_group(dtype):
    src, weights = sample((2, 96)), sample((96, 35), dtype, "bits")
    scale = sample((3, 35), "f32", "powers")
    wanted = src @ (weights.astype(np.float32) * scale.repeat(32, 0))
    assert_same(pf.matmul(src, weights, weights_scale=scale), wanted)
    assert_same(pf.matmul(src, pf.asarray(weights), weights_scale=scale), wanted)


@pytest.mark.parametrize(
    "dtype",
    [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
)
def test_products_of_any_float_type_accumulate_in_32_bits(dtype):
    src, weights = (abs(sample(shape)).astype(dtype) for shape in [(5, 1001), (1001, 18)])
    wanted = src.astype(np.float32) @ weights.astype(np.float32)
    assert_same(pf.matmul(src, weights, dtype="f32"), wanted)


SQUARE = sample((300, 300))


def multiply():
    assert_same(pf.matmul(SQUARE, SQUARE), np.einsum("ik,kj", SQUARE, SQUARE))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(ENGINE != "cpu", reason="no GPU driver survives a fork")
def test_parent_and_child_both_compute_after_a_fork():
    with threads(2):
        multiply()
        child = multiprocessing.get_context("fork").Process(target=multiply, daemon=True)
        child.start()
        multiply()
        child.join(120)
    assert child.exitcode == 0


def test_python_threads_share_primitives_and_functions():
    layer, unit = pf.Matmul(pf.Desc((None, 300), "f32"), SQUARE), SQUARE @ SQUARE

    def work(factor):
        src, wanted = factor * SQUARE[: 60 * factor], factor * unit[: 60 * factor]
        for _ in range(20):
            assert_array_equal(layer(src), wanted)
            assert_array_equal(pf.matmul(src, SQUARE), wanted)

    with threads(2), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def test_a_pickled_layer_brings_its_weights():
    layer = pickle.loads(pickle.dumps(pf.Matmul(pf.Desc((None, 300), "f32"), SQUARE, SQUARE[0])))
    for rows in (1, 20):
        assert_same(layer(SQUARE[:rows]), SQUARE[:rows] @ SQUARE + SQUARE[0])


def test_a_step_beyond_64_bits_does_not_spoil_a_result_that_fits():
    stored, top = np.uint64([0, 1, 2**64 - 1]), np.int64([2**63 - 1])
    assert pf.reorder(stored, dtype="f64", src_zero_point=2).tolist() == [-2, -1, 2.0**64]
    assert pf.reorder(stored[:2], dtype="u64", src_zero_point=2, src_scale=-2.0).tolist() == [4, 2]
    assert pf.binary(stored, 2, "add", src_zero_point=2).tolist() == stored.tolist()
    assert pf.sum([top, top, -top]).tolist() == top.tolist()
    assert pf.binary(top, top, "mul", dtype="f64").tolist() == [2.0**126]


def test_large_integers_that_cancel_leave_an_exact_result():
    def times(*factors):
        return [pf.post.binary("mul", np.int64([factor])) for factor in factors]

    instants, large = 1_700_000_000 * 10**9 + np.arange(3000) * 7_777_777_777, np.int64([2**62])
    got = pf.binary(instants + 10**9, instants, "sub", post_ops=times(10**9))
    assert set(got.tolist()) == {10**18}
    assert pf.binary(large + 2**37, large, "sub", post_ops=times(2**62)).tolist() == [2**63 - 1]
    chain = [*times(2**62, 0), pf.post.binary("add", large), *times(2**62)]
    assert pf.binary(large, large, "mul", post_ops=chain).tolist() == [2**63 - 1]
    root = pf.binary(large, large, "mul", dtype="f64", post_ops=[pf.post.eltwise("sqrt")])
    assert root.tolist() == [2.0**62]
