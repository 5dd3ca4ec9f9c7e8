"""One function of a model, run both as a graph and as calls made one by one."""

import re

import numpy as np

import primforge as pf
from primforge.graph import Graph


class OneByOne:
    """The methods of a `Graph`, on arrays."""

    reshape, permute = staticmethod(np.reshape), staticmethod(np.transpose)
    expand = staticmethod(np.broadcast_to)

    def __getattr__(self, name):
        return getattr(pf, name)

    def slice(self, x, *slices):
        return x[(*slices, ...)]

    def map(self, fn, x, *others, dtype=None):
        x = np.broadcast_to(x, np.broadcast_shapes(x.shape, *map(np.shape, others)))
        dtype = dtype or (x.dtype if x.dtype.kind not in "iub" else "f32")
        return pf.reorder(x, dtype=dtype, post_ops=[pf.post.custom(fn, *others)])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def built(model, *descs):
    """`model(graph, *inputs)` gives a value or a list of them, which are named y0, y1, ..."""
    graph = Graph()
    inputs = [graph.input(f"x{at}", pf.Desc.of(each)) for at, each in enumerate(descs)]
    for at, value in enumerate(listed(model(graph, *inputs))):
        graph.output(f"y{at}", value)
    return graph


def assert_close(found, wanted, tolerance=1e-5):
    """To a part of the largest value, since fusing may change the order of a sum."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "iub" or not tolerance:
        np.testing.assert_array_equal(found, wanted)
    else:
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest)


def steps_of(compiled):
    return re.findall(r"^\d+: (.*)$", compiled.explain(), re.MULTILINE)


def checked_steps(model, *arrays, engine=None, tolerance=1e-5):
    """What `explain` lists, once the graph is known to agree with the calls."""
    compiled = built(model, *arrays).compile(engine)
    results = vars(compiled(*arrays)).values()
    for found, wanted in zip(results, listed(model(OneByOne(), *arrays)), strict=True):
        assert_close(found, np.asarray(wanted), tolerance)
    return steps_of(compiled)
