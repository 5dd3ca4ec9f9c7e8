"""The norms, PReLU, shuffle, LRN and resampling on values that can be worked out on paper."""

import math
from fractions import Fraction

import numpy as np
import pytest

import primforge as pf
from primforge.api.dispatch import call
from primforge.core.dtypes import S64
from primforge.ir.stage import Plan, Write
from primforge.ops.building import Builder
from primforge.ops.indexing import Indexed
from primforge.ops.operation import Operation
from primforge.ops.resampling import Line

LAYOUTS = ["abx", "axb", "aBx8b", "aBx16b"]
NAN, INF = math.nan, math.inf


def line(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, -1)


def close(got, wanted):
    np.testing.assert_allclose(np.asarray(got), wanted, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm_computes_biased_statistics(layout):
    src = pf.reorder(np.float32([[[1, 3], [0, 0]], [[1, 3], [8, 8]]]), layout=layout)
    result = pf.batch_norm(src, np.float32([2, 3]), np.float32([10, 20]), eps=0, save=True)
    close(result.mean, [2, 4])
    close(result.variance, [1, 16])
    close(result.dst, [[[8, 12], [17, 17]], [[8, 12], [23, 23]]])


def test_batch_norm_with_given_statistics_an_addend_and_relu():
    steps = [pf.post.binary("add", np.float32([[1, -9]])), pf.post.eltwise("relu")]
    given = {"mean": np.float32([1, 2]), "variance": np.float32([3, 15])}
    result = pf.batch_norm(np.float32([[5, 10]]), eps=1, post_ops=steps, save=True, **given)
    close(result.dst, [[3, 0]])
    close(result.variance, [3, 15])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("repeats", [1, 200])
def test_group_norm_spans_the_channels_of_a_group(layout, repeats):
    src = np.float32([[1, 3, 0, 8], [5, 5, 2, 6]])[:, :, None].repeat(repeats, 2)
    scale = np.float32([1, 2, 3, 4])
    result = pf.group_norm(pf.reorder(src, layout=layout), 2, scale, eps=0, save=True)
    close(result.mean, [[2, 4], [5, 4]])
    close(result.variance, [[1, 16], [0, 4]])
    close(np.asarray(result.dst)[:, :, -1], [[-1, 2, -3, 4], [NAN, NAN, -3, 4]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_variance_is_accurate_far_from_zero(layout):
    src = pf.reorder(np.tile(np.float32([10_001, 9_999]), (2, 4, 256)), layout=layout)
    close(pf.batch_norm(src, save=True).variance, np.ones(4))
    close(pf.group_norm(src, 2, save=True).variance, np.ones((2, 2)))


def test_prelu_has_a_slope_for_each_channel():
    src = np.float32([[[-2, 4, NAN], [-2, 0, -INF]]])
    close(pf.prelu(src, np.float32([[0.5], [-3]])), [[[-1, 4, NAN], [6, 0, INF]]])


def test_prelu_of_integers_is_exact():
    large = (1 << 60) + 1
    assert pf.prelu(np.int64([large, -large]), np.int64([3])).tolist() == [large, -3 * large]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shuffle_deals_from_each_group_in_turn(layout):
    src = pf.reorder(np.arange(6, dtype=np.int8).reshape(1, 6, 1), layout=layout)
    assert np.asarray(pf.shuffle(src, 2)).ravel().tolist() == [0, 3, 1, 4, 2, 5]
    assert np.asarray(pf.shuffle(src, 3, -2)).ravel().tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shuffle_and_nearest_keep_every_bit(layout):
    bits = np.uint16([0x7C01, 0xFE55, 0x8000, 1]).reshape(1, 4, 1)
    src = pf.reorder(bits.view(np.float16), layout=layout)
    assert np.array_equal(np.asarray(pf.shuffle(src, 2)).view(np.uint16), bits[:, [0, 2, 1, 3]])
    wider = np.asarray(pf.resampling(src, "nearest", 3))
    assert np.array_equal(wider.view(np.uint16), bits.repeat(3, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lrn_across_channels(layout):
    src = pf.reorder(np.float32([1, 2, 3, 4]).reshape(1, 4, 1), layout=layout)
    wanted = np.reshape([1 / 6, 2 / 15, 3 / 30, 4 / 26], (1, 4, 1))
    close(pf.lrn(src, 3, alpha=3, beta=1), wanted)
    # An even size has the window of the odd one below it, and divides by itself.
    close(pf.lrn(src, 4, alpha=4, beta=1), wanted)
    close(pf.lrn(src, 99, alpha=99, k=51), np.reshape([1, 2, 3, 4], (1, 4, 1)) / 27)


def test_lrn_within_a_channel_divides_by_the_whole_box():
    counts = np.outer([2, 3, 2], [2, 3, 3, 2])
    src = np.ones((1, 1, 3, 4), np.float32)
    close(pf.lrn(src, 3, alpha=9, beta=1, k=0, within_channel=True)[0, 0], 1 / counts)


@pytest.mark.parametrize(("layout", "half"), [("abx", 2), ("axb", 2), ("abx", 20), ("aBx8b", 8)])
def test_lrn_windows_of_any_width(configuration, layout, half):
    src = np.ones((2, 37, 19), np.float32)
    src[1, 0] = NAN
    counts = np.float32([min(at + half, 36) - max(at - half, 0) + 1 for at in range(37)])
    wanted = np.broadcast_to(1 / counts[:, None], src.shape).copy()
    wanted[1, : half + 1] = NAN
    size = 2 * half + 1
    close(pf.lrn(pf.reorder(src, layout=layout), size, alpha=size, beta=1, k=0), wanted)


@pytest.mark.parametrize(
    ("algorithm", "coordinates", "wanted"),
    [
        ("nearest", "half_pixel", [0, 0, 30, 60, 60]),
        ("nearest", "align_corners", [0, 30, 30, 60, 60]),
        ("nearest", "asymmetric", [0, 0, 30, 30, 60]),
        ("linear", "half_pixel", [0, 12, 30, 48, 60]),
        ("linear", "align_corners", [0, 15, 30, 45, 60]),
        ("linear", "asymmetric", [0, 18, 36, 54, 60]),
    ],
)
def test_resampling_three_to_five(algorithm, coordinates, wanted):
    close(pf.resampling(line(0, 30, 60), algorithm, 5, coordinates=coordinates), [[wanted]])


def test_resampling_to_one_element():
    src = line(0, 10, 20, 30)
    close(pf.resampling(src, "linear", 1), [[[15]]])
    close(pf.resampling(src, "nearest", 1), [[[20]]])
    close(pf.resampling(src, "linear", 1, coordinates="align_corners"), [[[0]]])


def test_bilinear():
    src = np.float32([[[[0, 4], [8, 20]]]])
    got = pf.resampling(src, "linear", (3, 3), coordinates="align_corners")
    close(got, [[[[0, 2, 4], [4, 8, 12], [8, 14, 20]]]])


def test_a_neighbour_without_weight_does_not_count():
    got = pf.resampling(line(1, NAN, INF, 2), "linear", 7, coordinates="align_corners")
    close(got, [[[1, NAN, NAN, NAN, INF, INF, 2]]])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64])
@pytest.mark.parametrize("size", [10, 24, 25, 33, 49, 50, 99, 101, 250])
def test_nearest_at_every_pace(dtype, size):
    got = pf.resampling(np.arange(100, dtype=dtype).reshape(1, 1, -1), "nearest", size)
    assert got.ravel().tolist() == [(2 * at + 1) * 100 // (2 * size) for at in range(size)]


def test_indices_are_exact_where_floats_are_not():
    source, result = 300_007, 299_993
    got = pf.resampling(np.arange(source, dtype=np.int32).reshape(1, 1, -1), "nearest", result)
    assert np.array_equal(got.ravel(), (2 * np.arange(result) + 1) * source // (2 * result))


def test_indices_are_exact_where_their_products_pass_64_bits():
    source, result = (1 << 41) + 12_345, (1 << 35) - 777

    class Floors(Operation):
        name = "floors"

        def plan(self, parameters, context):
            builder = Builder(context, context.shape("src"))
            places = Line.of("linear", "half_pixel", source, result)
            floor, _, _ = places.divided(builder, builder.read("src"))
            return Plan((builder.map(self.name, builder.finish(floor)),), {})

    positions = [0, 1, result // 3, result // 2, result - 1]
    half = Fraction(1, 2)
    wanted = [math.floor((at + half) * source / result - half) for at in positions]
    assert call(Floors(), (), {"src": np.int64(positions)}, {}).tolist() == wanted


def test_resampling_the_largest_broadcast():
    src = np.broadcast_to(np.uint8(7), (1, 1, (1 << 62) + 1))
    assert pf.resampling(src, "linear", 3).tolist() == [[[7, 7, 7]]]


@pytest.mark.parametrize(("layout", "dtype"), [("abx", "u4"), ("axb", "f32"), ("aBx8b", "u8")])
def test_a_load_reads_nothing_where_it_is_not_valid(configuration, layout, dtype):
    class Take(Operation):
        name = "take"
        inputs = ("src", "places")

        def plan(self, parameters, context):
            builder = Builder(context, context.shape("src"))
            place = builder.read("places", lambda each: each.permute([0, None]))
            valid = (place >= 0) & (place < builder.scalar(builder.shape[1], S64))
            value = Indexed(builder, context.tensors["src"], [1]).at({1: place}, valid)
            write = Write(builder.add(context.tensors["dst"]), value)
            return Plan((builder.map(self.name, write),), {})

    values = (np.arange(2 * 37 * 5).reshape(2, 37, 5) % 15 + 1).astype(np.uint8)
    places, missing = np.arange(37)[::-1].copy(), [0, 20, 36]
    wanted = values[:, places]
    places[missing], wanted[:, missing] = [-1, 1 << 40, -1 << 40], 0
    tensors = {"src": pf.reorder(values, dtype=dtype, layout=layout), "places": places}
    assert np.array_equal(np.asarray(call(Take(), (), tensors, {"dtype": "u8"})), wanted)


@pytest.mark.parametrize("layout", ["abx", "axb"])
@pytest.mark.parametrize(
    "run",
    [
        lambda src, **options: pf.lrn(src, 5, alpha=1, **options),
        lambda src, **options: pf.lrn(src, 3, alpha=1, within_channel=True, **options),
        lambda src, **options: pf.shuffle(src, 4, **options),
        lambda src, **options: pf.batch_norm(src, **options),
        lambda src, **options: pf.group_norm(src, 4, **options),
    ],
)
def test_the_result_may_lie_on_the_source(layout, run):
    values = np.random.default_rng(0).normal(size=(2, 80, 12, 12)).astype(np.float32)
    src = pf.reorder(values, layout=layout)
    wanted = run(src)
    close(run(src, out=src), wanted)


IMAGE = np.zeros((2, 6, 4, 5), np.float32)
SIX = np.ones(6, np.float32)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: pf.batch_norm(SIX), r"src is \(6,\): it must be \(N, C, \.\.\.\)"),
        (lambda: pf.batch_norm(IMAGE, SIX[:5]), r"scale is \(5,\).*shape \(6,\)"),
        (lambda: pf.batch_norm(IMAGE, mean=SIX), "only mean is given.*Pass both"),
        (lambda: pf.batch_norm(IMAGE, eps=-1), "eps is -1"),
        (lambda: pf.group_norm(IMAGE, 4), "groups is 4.*divide the 6 channels"),
        (lambda: pf.group_norm(IMAGE, 0), "groups is 0: it must be 1 or more"),
        (lambda: pf.group_norm(IMAGE, 3, mean=SIX, variance=SIX), r"mean is.*shape \(2, 3\)"),
        (lambda: pf.prelu(IMAGE, SIX), r"weights.reshape\(-1, 1, 1\)"),
        (lambda: pf.prelu(IMAGE[0], SIX[:4]), r"weights.reshape\(-1, 1\)"),
        (lambda: pf.shuffle(IMAGE, 4), "groups is 4.*axis 1, which is 6"),
        (lambda: pf.shuffle(IMAGE, 2, 4), "axis names axis 4"),
        (lambda: pf.lrn(IMAGE, 0), "size is 0"),
        (lambda: pf.lrn(IMAGE, 3, beta="1"), "beta is '1'"),
        (lambda: pf.resampling(IMAGE, "bilinear", 8), "algorithm.*linear"),
        (lambda: pf.resampling(IMAGE, "linear", (8,)), "sizes has 1 entries.*2 spatial axes"),
        (lambda: pf.resampling(IMAGE, "linear", (8, -1)), "sizes is.*negative"),
        (lambda: pf.resampling(IMAGE, "linear", 1.5), "sizes is 1.5: it must be an integer"),
        (lambda: pf.resampling(IMAGE, "linear", 8, coordinates="corners"), "coordinates"),
        (lambda: pf.resampling(IMAGE[:, :, :0], "linear", 8), "an empty image has no value"),
    ],
)
def test_errors_teach(run, message):
    with pytest.raises(pf.InvalidArgument, match=message):
        run()
