"""What a convolution compiles, and how much memory it takes beyond its tensors."""

import numpy as np
import pytest

import primforge as pf
from primforge.targets.disk_cache import statistics
from tests.support.compare import sample, threads

# The channels of the source, the weights' shape, and the keywords.
KINDS = {
    "direct": (32, (48, 32, 3, 3), {"padding": 1}),
    "first": (3, (64, 3, 7, 7), {"strides": 2, "padding": 3}),
    "pointwise": (32, (48, 32, 1, 1), {}),
    "depthwise": (32, (32, 1, 3, 3), {"padding": 1, "groups": 32}),
    "winograd": (64, (64, 64, 3, 3), {"padding": 1, "algorithm": "winograd"}),
}
either_layout = pytest.mark.parametrize("layout", ["nchw", "nhwc"])


def layer_of(kind, batch, sizes, layout):
    channels, filters, keywords = KINDS[kind]
    src = pf.Desc((batch, channels, *sizes), "f32", layout)
    return pf.Convolution(src, sample(filters), **keywords)


def kernels_loaded():
    return statistics.compiled + statistics.read_from_disk


@either_layout
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_image_size_compiles_nothing(kind, layout):
    layer = layer_of(kind, None, (None, None), layout)

    def run(batch, height, width):
        layer(pf.Tensor(pf.Desc((batch, KINDS[kind][0], height, width), "f32", layout)))

    run(1, 56, 56)
    warm = kernels_loaded()
    for sizes in np.random.default_rng(0).integers([1, 24, 24], [4, 80, 80], (12, 3)):
        run(*sizes.tolist())
    assert kernels_loaded() == warm


@either_layout
@pytest.mark.parametrize("kind", KINDS)
def test_scratch_memory_does_not_grow_with_the_batch(kind, layout):
    with threads(2):
        few, many = (layer_of(kind, n, (56, 56), layout).desc("scratchpad") for n in (8, 512))
    assert many.nbytes <= few.nbytes


@either_layout
def test_a_huge_image_takes_little_scratch_memory(layout):
    with threads(2):
        assert layer_of("first", 1, (4096, 4096), layout).desc("scratchpad").nbytes < 64 << 20


def test_windows_that_lie_far_apart_take_little_scratch_memory():
    image, batch = pf.Desc((1, 3, 4096, 4096), "f32"), pf.Desc((256, 64, 128, 128), "f32")
    with threads(2):
        layers = [
            pf.Convolution(image, sample((8, 3, 3, 3)), strides=256),
            pf.Convolution(batch, sample((8, 64, 3, 3)), strides=100),
            pf.Pooling(image, "max", 256, padding=1),
        ]
        assert max(each.desc("scratchpad").nbytes for each in layers) < 20 << 20


def test_blocks_that_memory_has_cut_short_cover_the_result():
    src, weights = sample((3, 4, 1100, 1000)), sample((8, 4, 2, 2))
    expected = pf.convolution(pf.reorder(src, layout="nhwc"), weights, strides=250)
    assert np.allclose(pf.convolution(src, weights, strides=250), expected)
