"""Convolutions whose tensors lie on a device."""

from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.bench import reference
from primforge.bench.reference import backward
from tests.support.compare import assert_matches, post_op, sample

RELU = reference.Eltwise("relu")


def launches(primitive, name):
    return primitive.explain().count(f"runs {name}:")


class Case(NamedTuple):
    src: tuple
    weights: tuple
    windows: dict
    dtype: str = "f16"
    is_last: bool = True

    @property
    def options(self):
        return self.windows | ({"fpmath": "tf32"} if self.dtype == "f32" else {})

    def result_shape(self):
        described = (pf.Desc(each, "f32") for each in (self.src, self.weights))
        return pf.Convolution(*described, **self.windows).desc("dst").shape

    def tensors(self, device, *shapes, fill="small"):
        """On the host, and then on the device."""
        given = [sample(shape, self.dtype, fill, seed) for seed, shape in enumerate(shapes)]
        return given, [self.placed(each, device) for each in given]

    def placed(self, values, device):
        tag = f"a{'cde'[: values.ndim - 2]}b" if self.is_last else "abcde"[: values.ndim]
        return pf.asarray(pf.reorder(values, layout=tag) if values.ndim > 1 else values, device)

    def check_forward(self, device):
        """With a bias and a ReLU. It returns the primitive, as `check_backward` does."""
        (src, *others), (there, *_) = self.tensors(device, *self[:2], self.weights[:1])
        options = {**self.options, "post_ops": [post_op(RELU)], "engine": device}
        layer = pf.Convolution(pf.Desc.of(there), *others, **options)
        expected = reference.convolution(src, *others, **self.windows, post_ops=[RELU])
        assert_matches(layer(there).numpy(), expected)
        return layer

    def check_backward(self, device, with_infinities=False):
        """The infinities lie at the corners, where some of their taps miss."""
        given, _ = self.tensors(device, self.result_shape(), self.src, self.weights)
        if with_infinities:
            given[2].flat[0], given[2].flat[-1], given[0].flat[-1] = np.inf, -np.inf, np.inf
        there = [self.placed(each, device) for each in given]
        layer = pf.ConvolutionBackward(*map(pf.Desc.of, there), **self.options, engine=device)
        got = layer(*there)
        for field, expected in backward.convolution(*given, **self.windows).items():
            assert_matches(getattr(got, field).numpy(), expected)
        return layer
