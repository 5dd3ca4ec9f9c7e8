"""A bad argument gives a `pf.Error` that names it, and nothing is written."""

import numpy as np
import pytest

import primforge as pf
from tests.support.compare import assert_same, sample

X, W, ROW = sample((4, 6)), sample((6, 6)), sample((6,))

# Each of these is valid, and has a result of X's shape.
VALID = {
    "reorder": {"src": X},
    "matmul": {"src": X, "weights": W},
    "inner_product": {"src": X, "weights": W},
    "reduction": {"src": sample((4, 6, 2)), "algorithm": "norm_lp_sum", "axes": 2},
    "eltwise": {"src": X, "algorithm": "relu"},
    "binary": {"src": X, "src1": ROW, "algorithm": "add"},
    "softmax": {"src": X},
    "layer_norm": {"src": X},
    "concat": {"srcs": [X[:1], X[1:]], "axis": 0},
    "sum": {"srcs": [X, X]},
}


def refused(name, changes, named, error=None):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(error or pf.InvalidArgument, match=named):
        getattr(pf, name)(**{"out": out} | VALID[name] | changes)
    assert (out == 7).all()


def read_only():
    array = np.zeros(X.shape, np.float32)
    array.flags.writeable = False
    return array


def repeating():
    return np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), X.shape, (0, 4))


@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("out", np.zeros((4, 7), np.float32)),
        ("out", np.zeros((2, 4, 6), np.float32)),
        ("out", np.zeros(X.shape, np.complex64)),
        ("out", read_only()),
        ("out", repeating()),
        ("out", X.tolist()),
        ("dtype", "f33"),
        ("dtype", "s8"),
        ("layout", "abc"),
        ("layout", 3),
        ("src_scale", np.ones(5, np.float32)),
        ("src_scale", "large"),
        ("src_zero_point", np.ones((7, 1, 1, 1), np.int32)),
        ("dst_scale", np.ones((3, 6), np.float32)),
        ("dst_scale", np.ones((4, 0), np.float32)),
        ("dst_zero_point", np.ones(3, np.int32)),
        ("post_ops", ["relu"]),
        ("post_ops", 3),
        ("fpmath", "sloppy"),
        ("accumulation", "sloppy"),
        ("engine", "abacus"),
        ("stream", "abacus"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keywords_that_every_primitive_takes(name, argument, value):
    refused(name, {argument: value}, argument.replace("src_", "src0?_"))


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("reorder", "src", None),
        ("reorder", "src", "text"),
        ("reorder", "src", [[1.0], [1.0, 2.0]]),
        ("reorder", "src", X.astype(np.complex64)),
        ("reorder", "src", X.astype(object)),
        ("reorder", "src", pf.Desc(X.shape, "f32")),
        ("matmul", "src", np.float32(1)),
        ("matmul", "weights", None),
        ("matmul", "weights", sample((5, 6))),
        ("matmul", "weights", sample((1, 6))),
        ("matmul", "bias", sample((5,))),
        ("matmul", "bias", sample((3, 4, 6))),
        ("matmul", "weights_scale", sample((4, 6))),
        ("matmul", "weights_zero_point", sample((4,), "s8")),
        ("inner_product", "weights", sample((6, 5))),
        ("inner_product", "weights", ROW),
        ("inner_product", "bias", sample((4,))),
        ("reduction", "algorithm", "median"),
        ("reduction", "algorithm", ["sum"]),
        ("reduction", "axes", 3),
        ("reduction", "axes", -4),
        ("reduction", "axes", (2, -1)),
        ("reduction", "axes", 2.0),
        ("reduction", "axes", "2"),
        ("reduction", "p", 0.0),
        ("reduction", "p", np.nan),
        ("reduction", "p", "two"),
        ("reduction", "eps", None),
        ("eltwise", "algorithm", "gelu"),
        ("eltwise", "algorithm", None),
        ("eltwise", "alpha", "steep"),
        ("eltwise", "alpha", ROW),
        ("eltwise", "beta", 2.0),
        ("binary", "src1", sample((3,))),
        ("binary", "src1", sample((2, 6))),
        ("binary", "src1", None),
        ("binary", "algorithm", "plus"),
        ("binary", "condition", X > 0),
        ("binary", "src1_scale", sample((4,))),
        ("softmax", "axis", 2),
        ("softmax", "axis", 1.0),
        ("softmax", "axis", (0, 1)),
        ("layer_norm", "src", np.float32(1)),
        ("layer_norm", "scale", sample((4,))),
        ("layer_norm", "shift", sample((2, 4, 6))),
        ("layer_norm", "mean", sample((4,))),
        ("layer_norm", "eps", -1.0),
        ("layer_norm", "eps", "small"),
        ("concat", "srcs", []),
        ("concat", "srcs", None),
        ("concat", "srcs", [X[:1], X[1:, :5]]),
        ("concat", "srcs", [X[0], X[1:]]),
        ("concat", "axis", 2),
        ("concat", "src_scale", [1.0, 2.0, 3.0]),
        ("sum", "srcs", []),
        ("sum", "srcs", [X, X[:3]]),
        ("sum", "scales", [1.0]),
        ("sum", "scales", [1.0, "two"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_primitives_own_arguments(name, argument, value):
    refused(name, {argument: value}, argument.replace("srcs", "src"))


def test_arguments_that_disagree():
    refused("binary", {"algorithm": "select"}, "condition")
    refused("binary", {"algorithm": "select", "condition": sample((5,), "boolean")}, "condition")
    refused("layer_norm", {"mean": ROW, "variance": ROW}, "mean|variance")
    refused("matmul", {"src": sample((2, 4, 6)), "weights": sample((3, 6, 6))}, "weights")


def test_a_misspelt_name_is_met_with_the_right_one():
    refused("eltwise", {"algorithm": "hardswich"}, "mean 'hardswish'")


def test_an_unknown_keyword_is_not_ignored():
    refused("reorder", {"weights_scale": 2.0}, "weights_scale", (TypeError, pf.InvalidArgument))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: pf.post.eltwise("gelu"), "algorithm"),
        (lambda: pf.post.eltwise("tanh", 2.0), "alpha"),
        (lambda: pf.post.binary("plus", ROW), "algorithm"),
        (lambda: pf.post.binary("add", sample((5,))), "post"),
        (lambda: pf.post.binary("add", sample((2, 4, 6))), "post"),
        (lambda: pf.post.binary("add", ROW, scale=sample((4,))), "scale"),
        (lambda: pf.post.binary("select", ROW), "condition"),
        (lambda: pf.post.prelu(sample((5,))), "post"),
        (lambda: pf.post.sum("twice"), "scale"),
        (lambda: pf.post.sum(dtype="s8"), "dtype"),
        (lambda: pf.post.custom("square"), "custom|fn"),
        (lambda: pf.post.custom(lambda x: None), "custom|fn"),
        (lambda: pf.post.custom(lambda x, missing: x), "custom|fn"),
        (lambda: pf.post.custom(lambda x: x if x > 0 else -x), "where"),
    ],
)
def test_post_ops(make, named):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(pf.InvalidArgument, match=named):
        pf.reorder(X, out=out, post_ops=[make()])
    assert (out == 7).all()


def test_the_sum_post_op_needs_something_to_add():
    with pytest.raises(pf.InvalidArgument, match="out"):
        pf.reorder(X, post_ops=[pf.post.sum()])


@pytest.mark.parametrize("argument", ["rounding", "dropout", "scratchpad"])
def test_an_attribute_of_the_wrong_kind(argument):
    refused("matmul", {argument: object()}, argument)


@pytest.mark.parametrize(
    ("tensors", "named", "culprit"),
    [
        ((X.astype(np.float64), ROW), {}, "src"),
        ((X[:, :5], ROW), {}, "src"),
        ((X[None], ROW), {}, "src"),
        ((X, ROW[:1]), {}, "bias"),
        ((X,), {}, "bias"),
        ((X, ROW, ROW), {}, "bias"),
        ((X, ROW), {"src": X}, "src"),
        ((X, ROW), {"weights": W}, "weights"),
        ((X[:3], ROW), {}, "out"),
        ((X, ROW), {"out": np.zeros(X.shape, np.int8)}, "out"),
    ],
)
def test_a_primitive_holds_its_caller_to_the_description(tensors, named, culprit):
    layer = pf.Matmul(pf.Desc((None, 6), "f32"), W, pf.Desc((6,), "f32"))
    out = np.full(X.shape, 7, np.float32)
    for enter in (layer, layer.bind):
        with pytest.raises(pf.InvalidArgument, match=culprit):
            enter(*tensors, **{"out": out} | named)
    assert (out == 7).all()
    assert_same(layer(X, ROW), X @ W + ROW)


def test_fixed_sizes_are_checked_at_once_and_run_time_sizes_at_each_call():
    with pytest.raises(pf.InvalidArgument, match="weights"):
        pf.Matmul(pf.Desc((None, 5), "f32"), W)
    product = pf.Matmul(pf.Desc((None, None), "f32"), pf.Desc((None, None), "f32"))
    product(X, W)
    with pytest.raises(pf.InvalidArgument, match="weights"):
        product(X, W[:5])
    with pytest.raises(pf.InvalidArgument, match="bias"):
        product.desc("bias")


def test_a_call_that_has_run_before_is_still_checked():
    for _ in range(3):
        pf.matmul(X, W, out=np.zeros(X.shape, np.float32))
    refused("matmul", {"out": read_only()}, "out")
    refused("matmul", {"weights": W[:5]}, "weights")


def test_a_result_too_large_to_allocate():
    with pytest.raises(pf.OutOfMemory):
        pf.reorder(np.broadcast_to(np.float32(1), (2**28, 2**28)))
    assert_same(pf.reorder(X), X)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_number_of_threads(count):
    before = pf.get_num_threads()
    with pytest.raises(pf.InvalidArgument, match="threads"):
        pf.set_num_threads(count)
    assert pf.get_num_threads() == before


def test_errors_are_also_the_built_in_ones():
    assert issubclass(pf.InvalidArgument, ValueError)
    assert issubclass(pf.Unsupported, NotImplementedError)
    assert issubclass(pf.OutOfMemory, MemoryError)
    for error in (pf.InvalidArgument, pf.Unsupported, pf.OutOfMemory, pf.EngineUnavailable):
        assert issubclass(error, pf.Error)


def test_another_library_s_name_for_an_activation_leads_to_the_same_function():
    with pytest.raises(pf.InvalidArgument, match="Pass 'logistic'"):
        pf.eltwise(np.ones(3), "sigmoid")
