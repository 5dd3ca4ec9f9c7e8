"""A bad argument of a vision primitive gives an error that names it, and nothing is written."""

import numpy as np
import pytest

import primforge as pf
from tests.support.compare import sample

IMAGE, FILTERS, CHANNELS = sample((2, 4, 5, 5)), sample((4, 4, 3, 3)), sample((4,))

# Each of these is valid, and has a result of IMAGE's shape.
VALID = {
    "convolution": {"weights": FILTERS, "padding": 1},
    "deconvolution": {"weights": FILTERS, "padding": 1},
    "pooling": {"algorithm": "max", "kernel": 3, "strides": 1, "padding": 1},
    "batch_norm": {},
    "group_norm": {"groups": 2},
    "resampling": {"algorithm": "nearest", "sizes": 5},
    "prelu": {"weights": 0.5},
    "lrn": {"size": 3},
    "shuffle": {"groups": 2},
}
OF_WINDOWS = [
    ("src", IMAGE[0, 0]),
    ("src", IMAGE[None, None]),
    *[("strides", each) for each in (0, -1, 1.5, (1, 1, 1), "2")],
    *[("dilation", each) for each in (0, (1,), None)],
    *[("padding", each) for each in (0.5, (1, 1, 1), [(1, 1, 1), (1, 1)], [(1, None), 1])],
]
OF_FILTERS = [
    *[("weights", each) for each in (FILTERS[0], FILTERS[:3, :3], FILTERS[..., :0], None)],
    *[("groups", each) for each in (0, 3, 1.0)],
    *[("bias", sample(shape)) for shape in [(5,), (1, 3, 1, 1)]],
    ("weights_scale", sample((4,))),
]
OF_NORMS = [
    ("src", CHANNELS),
    ("scale", sample((5,))),
    ("shift", sample((3,))),
    ("mean", CHANNELS),
    ("eps", -1.0),
]
WRONG = {
    "convolution": [
        *OF_WINDOWS,
        *OF_FILTERS,
        ("algorithm", "fft"),
        ("padding", -2),
    ],
    "deconvolution": [*OF_WINDOWS, *OF_FILTERS, ("output_padding", -1), ("padding", 4)],
    "pooling": [*OF_WINDOWS, ("algorithm", "avg"), *[("kernel", n) for n in (0, (3,), None)]],
    "batch_norm": OF_NORMS,
    "group_norm": [*OF_NORMS, ("groups", 3), ("groups", 0), ("groups", None)],
    "resampling": [
        ("src", IMAGE[0, 0]),
        ("algorithm", "cubic"),
        ("coordinates", "corners"),
        *[("sizes", each) for each in (-1, 2.5, (5, 5, 5), None)],
    ],
    "prelu": [("weights", CHANNELS), ("weights", None)],
    "lrn": [("src", CHANNELS), ("size", 0), ("size", 2.5), ("alpha", "small"), ("k", None)],
    "shuffle": [("groups", 3), ("groups", 0), ("axis", 4), ("axis", None)],
}


@pytest.mark.parametrize("name", VALID)
def test_the_call_that_gets_spoiled_is_valid(name):
    run_time_batch = pf.Desc((None, *IMAGE.shape[1:]), "f32")
    primitive = getattr(pf, name.title().replace("_", ""))(run_time_batch, **VALID[name])
    assert primitive.desc("dst").shape == run_time_batch.shape


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [(name, *each) for name in WRONG for each in WRONG[name]],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_primitives_own_arguments(name, argument, value):
    out = np.full(IMAGE.shape, 7, np.float32)
    with pytest.raises(pf.InvalidArgument, match=argument):
        getattr(pf, name)(**{"src": IMAGE, "out": out} | VALID[name] | {argument: value})
    assert (out == 7).all()


def test_a_window_larger_than_the_padded_source():
    with pytest.raises(pf.InvalidArgument, match="window covers 9"):
        pf.convolution(IMAGE, FILTERS, padding=1, dilation=4)
    with pytest.raises(pf.InvalidArgument, match="window covers 8"):
        pf.pooling(IMAGE, "max", 8, padding=1)


def test_run_time_sizes_are_checked_at_each_call():
    layer = pf.Convolution(pf.Desc((None, None, None, None), "f32"), FILTERS)
    for src in (IMAGE[:, :3], IMAGE[:, :, :2]):
        with pytest.raises(pf.InvalidArgument, match="src"):
            layer(src)


def test_a_set_cannot_say_which_entry_is_for_which_axis():
    image = np.ones((1, 1, 6, 6), np.float32)
    with pytest.raises(pf.InvalidArgument, match="kernel is"):
        pf.pooling(image, "max", {3, 2})
    with pytest.raises(pf.InvalidArgument, match="sizes is a set"):
        pf.resampling(image, "nearest", {3, 2})


def test_an_empty_source_is_not_blamed_on_the_padding():
    with pytest.raises(pf.InvalidArgument, match="src has a spatial size of 0"):
        pf.deconvolution(IMAGE[..., :0], FILTERS, strides=4)


@pytest.mark.parametrize("padding", [(1, 2, 3, 4), [(1, 2, 3, 4), 1], [(), 1], [{1, 2}, 1]])
def test_misshapen_padding_is_told_of_pairs(padding):
    with pytest.raises(pf.InvalidArgument, match="pair"):
        pf.convolution(IMAGE, FILTERS, padding=padding)
