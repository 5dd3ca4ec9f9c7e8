"""The reference's gradients are those of its forward passes."""

import numpy as np
import pytest

from primforge.bench import reference
from primforge.bench.reference import backward

IMAGE, CHANNELS = (2, 4, 5, 4), {"scale": (4,), "shift": (4,)}
STATISTICS = {"mean": np.linspace(-1, 1, 4), "variance": np.linspace(1, 2, 4)}
WINDOW = {"strides": (2, 1), "padding": ((1, 2), (-1, 1)), "dilation": (1, 2)}
HEADS = {"query": (2, 4, 3, 2), "key": (1, 2, 5, 2), "value": (1, 2, 5, 3)}
POST_OPS = [
    reference.Binary("mul", np.arange(4.0)),
    reference.Eltwise("tanh"),
    reference.Binary("max", 0.1),
    reference.Binary("div", 3.0),
    reference.Prelu(np.float64(2)),
]
ATTRIBUTES = {"post_ops": POST_OPS, "dropout": reference.Dropout(0.25, 1), "dst_scale": 4.0}
PARAMETERS = {"alpha": 0.75, "beta": 1.5}

CASES = [
    *(("eltwise", {"src": (40,)}, {"algorithm": a, **PARAMETERS}) for a in reference.ACTIVATIONS),
    ("prelu", {"src": IMAGE, "weights": (4, 1, 1)}, {}),
    ("shuffle", {"src": (2, 6)}, {"groups": 2}),
    *(("softmax", {"src": (3, 4, 2)}, {"axis": 1, "log": log}) for log in (False, True)),
    *(("layer_norm", {"src": (3, 4), **CHANNELS}, {"rms": rms}) for rms in (False, True)),
    ("layer_norm", {"src": (4, 4), **CHANNELS}, STATISTICS),
    ("group_norm", {"src": IMAGE, **CHANNELS}, {"groups": 2}),
    *(("batch_norm", {"src": IMAGE, **CHANNELS}, more) for more in ({}, STATISTICS, ATTRIBUTES)),
    *(
        ("pooling", {"src": IMAGE}, {"algorithm": a, "kernel": (3, 2), "ceil_mode": True, **WINDOW})
        for a in reference.POOLINGS
    ),
    *(
        ("resampling", {"src": IMAGE}, {"algorithm": a, "sizes": (3, 7), "coordinates": where})
        for a in ("nearest", "linear")
        for where in reference.COORDINATES
    ),
    ("lrn", {"src": IMAGE}, {"size": 3, "alpha": 2.0}),
    ("lrn", {"src": IMAGE}, {"size": 4, "alpha": 2.0, "within_channel": True}),
    ("matmul", {"src": (2, 1, 3, 4), "weights": (3, 4, 5), "bias": (3, 1)}, {}),
    ("inner_product", {"src": IMAGE, "weights": (4, 4, 5, 4), "bias": (4,)}, {"src_scale": 0.5}),
    ("convolution", {"src": IMAGE, "weights": (6, 2, 3, 2), "bias": (6,)}, {"groups": 2, **WINDOW}),
    (
        "deconvolution",
        {"src": IMAGE, "weights": (4, 3, 3, 2), "bias": (6,)},
        {"groups": 2, "output_padding": (1, 0), **WINDOW},
    ),
    ("attention", HEADS, {"causal": "bottom_right", "kv_lengths": np.array([2, 5])}),
    ("attention", HEADS, {"mask": np.arange(5.0), "scale": 0.5, "dropout": ATTRIBUTES["dropout"]}),
]


@pytest.mark.parametrize(("name", "shapes", "parameters"), CASES)
def test_gradients_agree_with_finite_differences(name, shapes, parameters):
    generator = np.random.default_rng(0)
    inputs = {key: 2 * generator.standard_normal(shape) for key, shape in shapes.items()}
    if parameters.get("algorithm") in ("log", "sqrt", "pow"):
        inputs["src"] = abs(inputs["src"]) + 0.1

    def forward(**changed):
        return getattr(reference, name)(**inputs | changed, **parameters).values

    diff_dst = generator.standard_normal(forward().shape)
    found = getattr(backward, name)(diff_dst, **inputs, **parameters)
    assert found.keys() == inputs.keys()
    for key, given in inputs.items():
        assert found[key].values.shape == given.shape
        assert found[key].estimate.error.max() < 1e-10
        for step in 1e-6 * generator.standard_normal((3, *given.shape)):
            change = (forward(**{key: given + step}) - forward(**{key: given - step})) / 2
            wanted = pytest.approx((change * diff_dst).sum(), rel=1e-6, abs=1e-13)
            assert (found[key].values * step).sum() == wanted


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(
            ("eltwise", {"algorithm": each, **PARAMETERS})
            for each in ("relu", "clip_v2", "elu", "exp", "logistic", "sqrt", "tanh")
        ),
        ("softmax", {}),
        ("softmax", {"log": True}),
    ],
)
def test_the_result_serves_as_well_as_the_source(name, parameters):
    diff_dst, src = np.random.default_rng(0).standard_normal((2, 3, 20))
    saved = {"dst": getattr(reference, name)(src, **parameters).values}
    from_source = getattr(backward, name)(diff_dst, src, **parameters)
    from_result = getattr(backward, name)(diff_dst, None, **parameters, saved=saved)
    np.testing.assert_allclose(from_result["src"].values, from_source["src"].values, atol=1e-14)


@pytest.mark.parametrize(
    ("algorithm", "alpha", "beta", "slopes"),
    [
        ("relu", 0.5, None, [0.5, 0.5, 1]),
        ("abs", None, None, [-1, 0, 1]),
        ("elu", 2.0, None, [2 / np.e, 2, 1]),
        ("clip", -1.0, 1.0, [0, 1, 1]),
        ("clip_v2", -1.0, 1.0, [0, 1, 0]),
        ("hardsigmoid", 0.5, 0.5, [0, 0.5, 0]),
        ("hardswish", 0.5, 0.5, [0, 0.5, 1]),
    ],
)
def test_kinks_take_onednns_side(algorithm, alpha, beta, slopes):
    found = backward.eltwise(np.ones(3), np.array([-1.0, 0, 1]), algorithm, alpha, beta)["src"]
    assert found.values.tolist() == pytest.approx(slopes)
    assert found.estimate.error.max() < 1e-13


def test_the_first_of_equal_maxima_gets_the_gradient():
    src = np.float32([[[[0, 5, 5], [5, 1, 5]]]])
    found = backward.pooling(np.float32([[[[1, 10]]]]), src, "max", 2, strides=1)
    assert found["src"].values.tolist() == [[[[0, 11, 0], [0, 0, 0]]]]
