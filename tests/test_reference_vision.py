"""The references of the vision primitives, judged by PyTorch and by answers worked out on paper."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import primforge as pf
from primforge.bench import reference
from tests.support.compare import assert_matches, sample

INF, NAN = np.inf, np.nan
SPATIAL = [(11,), (9, 8), (6, 7, 8)]
every_rank = pytest.mark.parametrize("spatial", SPATIAL, ids=str)


def normal(*shape):
    return sample(shape, "f32", "normal")


@pytest.fixture
def agrees():
    """Check against a function of PyTorch: its f64 result closely, and its f32 one by the bound."""
    torch = pytest.importorskip("torch")

    def check(expected, name, *arguments, **keywords):
        def result(dtype):
            given = [
                torch.from_numpy(each.astype(dtype)) if isinstance(each, np.ndarray) else each
                for each in arguments
            ]
            return getattr(torch.nn.functional, name)(*given, **keywords).numpy()

        wanted = result(np.float64)
        # The reference rounds parameters such as eps to f32, as a kernel does.
        assert_allclose(expected.estimate.values, wanted, rtol=1e-7, atol=1e-12, strict=True)
        assert expected.wrong(np.float32(wanted + 1e-4 * abs(wanted).max())).all()
        return result(np.float32)

    return check


@every_rank
@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"), [(1, 0, 1, 1), (2, 1, 2, 2), (3, 4, 1, 4)]
)
def test_convolution_and_deconvolution(agrees, spatial, stride, padding, dilation, groups):
    rank, kernel = len(spatial), (3, 2, 1)[: len(spatial)]
    src, bias = normal(2, 4, *spatial), normal(8)
    shared = {"padding": padding, "dilation": dilation, "groups": groups}
    given = src, normal(8, 4 // groups, *kernel), bias
    expected = reference.convolution(*given, strides=stride, **shared)
    assert_matches(agrees(expected, f"conv{rank}d", *given, stride=stride, **shared), expected)
    given, shared["output_padding"] = (src, normal(4, 8 // groups, *kernel), bias), stride - 1
    expected = reference.deconvolution(*given, strides=stride, **shared)
    got = agrees(expected, f"conv_transpose{rank}d", *given, stride=stride, **shared)
    assert_matches(got, expected)


@every_rank
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, None, 0), (3, 2, 1), (2, 3, 1)])
def test_pooling(agrees, spatial, ceil_mode, kernel, stride, padding):
    src, shared = normal(2, 3, *spatial), {"padding": padding, "ceil_mode": ceil_mode}
    for algorithm, name, ours, theirs in [
        ("max", "max", {}, {}),
        ("max", "max", {"dilation": 2}, {"dilation": 2}),
        ("avg_include_padding", "avg", {}, {}),
        ("avg_exclude_padding", "avg", {}, {"count_include_pad": False}),
    ]:
        expected = reference.pooling(src, algorithm, kernel, strides=stride, **shared, **ours)
        name = f"{name}_pool{len(spatial)}d"
        assert_matches(agrees(expected, name, src, kernel, stride, **shared, **theirs), expected)


@pytest.mark.parametrize("spatial", [(), *SPATIAL], ids=str)
def test_norms_prelu_and_shuffle(agrees, spatial):
    src, scale, shift = normal(5, 12, *spatial), normal(12), sample((12,))
    mean, variance = sample((12,), seed=1), sample((12,), fill="positive")
    fixed = reference.batch_norm(src, scale, shift, mean=mean, variance=variance)
    agrees(fixed, "batch_norm", src, mean, variance, scale, shift)
    agrees(
        reference.batch_norm(src, eps=0.5), "batch_norm", src, None, None, training=True, eps=0.5
    )
    agrees(reference.group_norm(src, 2, scale, shift), "group_norm", src, 2, scale, shift)
    agrees(reference.prelu(src, scale.reshape(12, *[1] * len(spatial))), "prelu", src, scale)
    if spatial:
        agrees(reference.shuffle(src, 3), "channel_shuffle", src, 3)
        expected = reference.lrn(src, 5, alpha=0.5, k=2.0)
        assert_matches(agrees(expected, "local_response_norm", src, 5, 0.5, k=2.0), expected)


@every_rank
@pytest.mark.parametrize("sizes", [(23, 5, 1), (4, 16, 13)], ids=str)
def test_resampling(agrees, spatial, sizes):
    src, sizes = normal(2, 3, *spatial), sizes[: len(spatial)]
    linear = ["linear", "bilinear", "trilinear"][len(spatial) - 1]
    for algorithm, coordinates, theirs in [
        ("nearest", "asymmetric", {"mode": "nearest"}),
        ("nearest", "half_pixel", {"mode": "nearest-exact"}),
        ("linear", "half_pixel", {"mode": linear}),
        ("linear", "align_corners", {"mode": linear, "align_corners": True}),
    ]:
        expected = reference.resampling(src, algorithm, sizes, coordinates=coordinates)
        agrees(expected, "interpolate", src, sizes, **theirs)


def line(*values, dtype=np.float32):
    return np.array([[values]], dtype)


def test_uneven_and_negative_padding():
    src, weights = line(1, 2, 3, 4), line(1, 10)
    assert_array_equal(
        reference.convolution(src, weights, padding=[(-1, 2)]).values, line(32, 43, 4, 0)
    )
    got = reference.deconvolution(src, weights, padding=[(2, -1)], output_padding=1)
    assert_array_equal(got.values, line(23, 34, 40, 0, 0))
    with pytest.raises(pf.InvalidArgument):
        reference.convolution(src, weights, padding=[(-2, -1)])


def test_padding_is_a_real_zero_that_is_never_multiplied():
    src, ones = line(5, 6, dtype=np.uint8), line(1, 1, dtype=np.int8)
    got = reference.convolution(src, ones, padding=1, src_zero_point=7).values
    assert_array_equal(got, line(-2, -3, -1, dtype=np.int32), strict=True)
    assert_array_equal(reference.convolution(line(2), line(INF, 3, NAN), padding=1).values, line(6))


def test_only_winograd_loosens_the_bound():
    src, weights = sample((1, 4, 8, 8)), sample((4, 4, 3, 3))
    largest = reference.convolution(abs(src), abs(weights)).values.max()
    assert not reference.convolution(src, weights).estimate.error.any()
    assert not reference.convolution(src, weights, strides=2, algorithm="auto").estimate.error.any()
    loose = reference.convolution(src, weights, algorithm="auto")
    assert_allclose(loose.estimate.error, 2e-5 * largest, rtol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "dtype", "wanted"),
    [
        ("max", np.float32, [-INF, -3, 5]),
        ("max", np.int8, [-128, -3, 5]),
        ("avg_include_padding", np.float32, [0, -1.5, 4.5]),
        ("avg_exclude_padding", np.float32, [0, -3, 4.5]),
        ("avg_exclude_padding", np.int8, [0, -3, 4]),
    ],
)
def test_pooling_a_window_with_no_element(algorithm, dtype, wanted):
    got = reference.pooling(line(-3, 4, 5, dtype=dtype), algorithm, 2, padding=[(3, 0)]).values
    assert_array_equal(got, line(*wanted, dtype=dtype), strict=True)


def test_lrn_of_an_even_size_within_a_channel():
    got = reference.lrn(np.ones((1, 1, 3, 3)), 4, alpha=16.0, beta=1.0, k=0.0, within_channel=True)
    assert_allclose(got.values[0, 0], 1 / np.outer([2, 3, 2], [2, 3, 2]), 1e-15)


def test_lrn_of_a_vast_size():
    got = reference.lrn(np.ones((1, 4)), 2**40, alpha=2.0**40, beta=1.0, k=0.0)
    assert_allclose(got.values, np.full((1, 4), 1 / 4), 1e-15)


def test_coordinates_that_pytorch_lacks():
    got = reference.resampling(line(0, 4, NAN), "linear", 6, coordinates="asymmetric")
    assert_array_equal(got.values, line(0, 2, 4, NAN, NAN, NAN))
    got = reference.resampling(line(1, 2, 3), "nearest", 5, coordinates="align_corners")
    assert_array_equal(got.values, line(1, 2, 2, 3, 3))


def test_saved_statistics():
    src = sample((3, 6, 5), "f64", "normal")
    for (mean, variance), rows, axes in [
        (reference.batch_norm_statistics(src), src, (0, 2)),
        (reference.group_norm_statistics(src, 2), src.reshape(3, 2, 15), 2),
    ]:
        assert_matches(rows.mean(axes), mean)
        assert_matches(rows.var(axes), variance)
