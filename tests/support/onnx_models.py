"""Small ONNX models, built node by node, and their comparison with ONNX's reference evaluator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from primforge.onnx import Session
from tests.support.compare import ENGINE

if ENGINE != "cpu":
    Session.__init__.__defaults__ = (ENGINE,)


def ints(*values):
    return np.array(values, np.int64)


class Net:
    """`net.Add(x, array)` adds a node and returns its output's name. An array is an initializer."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, dtype, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def weights(self, *shape, scale=0.3):
        return self.random.normal(0, scale, shape).astype(np.float32)

    def _name(self, value):
        if isinstance(value, str):
            return value
        name = f"stored{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind}{len(self.nodes)}.{at}" for at in range(outputs)]
            self.nodes.append(helper.make_node(kind, map(self._name, inputs), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        domains = {each.domain for each in self.nodes} - {""}
        opsets = [
            helper.make_opsetid(*each) for each in [("", self.opset), *((d, 1) for d in domains)]
        ]
        return helper.make_model(graph, opset_imports=opsets)


def single(kind, *arrays, fed=None, opset=21, outputs=1, **attributes):
    """A model of one node, and its feeds. Inputs after the first `fed` are stored."""
    net, feeds, inputs = Net(opset), {}, list(arrays)
    for at, array in enumerate(arrays[:fed]):
        if not isinstance(array, str):
            feeds[f"x{at}"] = array = np.asarray(array)
            inputs[at] = net.input(f"x{at}", array.dtype, array.shape)
    names = getattr(net, kind)(*inputs, outputs=outputs, **attributes)
    return net.model(*([names] if outputs == 1 else names)), feeds


def result_of(kind, *arrays, engine=ENGINE, **options):
    model, feeds = single(kind, *arrays, **options)
    return Session(model, engine).run(None, feeds)[0]


def assert_close(found, expected, tolerance=1e-5):
    """Floats may be off by `tolerance` times the largest."""
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (np.ndarray, theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def assert_agrees(model, feeds, engine=ENGINE):
    assert_close(
        Session(model, engine).run(None, feeds), ReferenceEvaluator(model).run(None, feeds)
    )


def _linear(net, x, rows, columns):
    return net.Add(net.MatMul(x, net.weights(rows, columns)), net.weights(columns))


def _transformer_layer(net, x, mask, width=16, heads=2):
    """With shapes worked out by nodes, as exporters leave them."""
    outer = net.Slice(net.Shape(x), ints(0), ints(2))
    split = net.Concat(outer, ints(heads, -1), axis=0)
    query, key, value = (
        net.Transpose(net.Reshape(_linear(net, x, width, width), split), perm=order)
        for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    scores = net.Mul(net.MatMul(query, key), np.float32(0.35))
    weights = net.Softmax(scores if mask is None else net.Add(scores, mask), axis=-1)
    joined = net.Transpose(net.MatMul(weights, value), perm=(0, 2, 1, 3))
    x = net.Add(x, _linear(net, net.Reshape(joined, net.Shape(x)), width, width))
    x = net.LayerNormalization(x, net.weights(width) + 1, net.weights(width))
    return net.Add(x, _linear(net, net.Gelu(_linear(net, x, width, 32)), 32, width))


def text_model(causal):
    """A BERT, or with `causal` a GPT, of 50 tokens and up to 64 positions."""
    net = Net()
    tokens = net.input("tokens", np.int64, ["batch", "sequence"])
    present = net.Cast(net.input("mask", np.int64, ["batch", "sequence"]), to=onnx.TensorProto.BOOL)
    length = net.Gather(net.Shape(tokens), np.int64(1))
    places = net.Range(np.int64(0), length, np.int64(1))
    x = net.Add(net.Gather(net.weights(50, 16), tokens), net.Gather(net.weights(64, 16), places))
    allowed = net.Unsqueeze(present, ints(1, 2))
    if causal:
        allowed = net.And(allowed, net.LessOrEqual(places, net.Unsqueeze(places, ints(1))))
    mask = net.Where(allowed, np.float32(0), np.finfo(np.float32).min)
    return net.model(_transformer_layer(net, x, mask))


def text_feeds(batch, length):
    random = np.random.default_rng(batch + length)
    mask = np.arange(length) <= random.integers(length, size=(batch, 1))
    return {"tokens": random.integers(50, size=(batch, length)), "mask": mask.astype(np.int64)}


def residual_model():
    net = Net()
    x = net.Conv(net.input("x", np.float32, ["batch", 3, 12, 12]), net.weights(8, 3, 3, 3))
    statistics = (net.weights(8) + 1, net.weights(8), net.weights(8), net.weights(8) ** 2 + 1)
    x = net.Relu(net.BatchNormalization(x, *statistics))
    x = net.MaxPool(x, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    x = net.Relu(net.Add(x, net.Conv(x, net.weights(8, 8, 3, 3), auto_pad="SAME_UPPER")))
    pooled = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(pooled, net.weights(5, 8), net.weights(5), transB=1))


def patch_model():
    """A ViT: patches, a class token that is expanded to the batch, and a layer."""
    net = Net()
    image = net.input("x", np.float32, ["batch", 3, 12, 12])
    patches = net.Conv(image, net.weights(16, 3, 4, 4), net.weights(16), strides=(4, 4))
    rows = net.Transpose(net.Reshape(patches, ints(0, 16, -1)), perm=(0, 2, 1))
    shape = net.Concat(net.Shape(image, end=1), ints(1, 1), axis=0)
    x = net.Concat(net.Expand(net.weights(1, 1, 16), shape), rows, axis=1)
    return net.model(net.Gather(_transformer_layer(net, x, None), np.int64(0), axis=1))


def image_feeds(batch):
    return {"x": np.random.default_rng(batch).standard_normal((batch, 3, 12, 12), np.float32)}
