"""Describe once, run many times."""

import gc
import pickle

import numpy as np
import pytest

import primforge as pf
from tests.support.catalogue import PRIMITIVES, cases_of_each_primitive
from tests.support.compare import assert_same, check, sample
from tests.support.strategies import cases, matmuls

STYLES = ["class", "bound", "pickled"]


@cases_of_each_primitive(9)
def test_a_class_computes_what_its_function_does(name, data):
    check(data.draw(PRIMITIVES[name](odds=4, styles=STYLES)))


@cases(25, matmuls(["f32"], odds=0, styles=STYLES))
def test_f32_products_with_packed_or_run_time_weights(call):
    check(call)


def test_constants_are_copied():
    src, constants = sample((5, 8)), [sample((8, 19)), sample((19,)), sample((5, 19))]
    weights, bias, residual = constants
    wanted = src @ weights + bias + residual
    layer = pf.Matmul(pf.Desc.of(src), weights, bias, post_ops=[pf.post.binary("add", residual)])
    for constant in constants:
        constant[...] = np.nan
    assert_same(layer(src), wanted)


def test_a_function_keeps_no_contents():
    src, weights, scale = sample((5, 8)), sample((8, 19)), np.array(1, np.float32)
    for _ in range(3):
        assert_same(pf.matmul(src, weights, weights_scale=scale), src @ weights * scale)
        weights += 1
        scale *= 2


def test_each_call_has_its_own_result():
    src = sample((4, 4))
    double = pf.Binary(pf.Desc.of(src), 2.0, "mul")
    first, second = double(src), double(src + 1)
    assert_same(first, 2 * src)
    assert_same(second, 2 * src + 2)


def test_strides_may_change_from_call_to_call():
    whole, weights = sample((40, 40)), sample((20, 9))
    layer = pf.Matmul(pf.Desc((20, 20), "f32"), weights)
    corner = whole[:20, :20]
    for src in (corner.copy(), corner, corner.T, whole[::-2, ::2], corner.copy()):
        assert_same(layer(src), src @ weights)


def test_every_size_may_be_left_to_run_time():
    unknown = pf.Desc((None, None), "f32")
    product, total = pf.Matmul(unknown, unknown), pf.Reduction(unknown, "sum", 0)
    for rows, depth, columns in [(1, 1, 1), (7, 33, 65), (0, 4, 3), (3, 0, 2), (70, 600, 1)]:
        src, weights = sample((rows, depth)), sample((depth, columns))
        assert_same(product(src, weights), src @ weights)
        assert_same(total(src), src.sum(0))


def test_run_time_arguments_come_in_order_or_by_name():
    src, weights, bias, gate = sample((3, 4)), sample((4, 5)), sample((5,)), sample((3, 5))
    steps = [pf.post.eltwise("abs"), pf.post.binary("mul", pf.Desc.of(gate))]
    layer = pf.Matmul(
        pf.Desc.of(src), weights, pf.Desc.of(bias), src_scale=pf.Desc((), "f32"), post_ops=steps
    )
    wanted = abs(2 * src @ weights + bias) * gate
    assert_same(layer(src, bias, gate, src_scale=np.float32(2)), wanted)
    assert_same(layer(post1=gate, bias=bias, src=src, src_scale=2.0), wanted)


def test_many_sources_come_one_by_one_or_as_a_list():
    first, second = sample((2, 3)), sample((4, 3))
    join = pf.Concat([pf.Desc((None, 3), "f32")] * 2, 0)
    for got in (join(first, second), join([first, second]), join(src1=second, src0=first)):
        assert_same(got, np.vstack([first, second]))


def test_packed_weights_can_be_shared(configuration):
    weights = sample((300, 131))
    layer = pf.Matmul(pf.Desc((None, 300), "f32"), pf.Desc(weights.shape, "f32", "any"))
    packed = pf.reorder(weights, layout=layer.desc("weights"))
    assert pf.Desc.of(packed) == layer.desc("weights")
    for rows in (1, 50):
        src = sample((rows, 300))
        assert_same(layer(src, packed), src @ weights)
        assert_same(pf.matmul(src, packed), src @ weights)


def test_desc_describes_the_result():
    src = sample((2, 3, 4, 5))
    to_channels_last = pf.Reorder(pf.Desc.of(src), dtype="s8", layout="nhwc")
    assert to_channels_last.desc("src") == pf.Desc.of(src)
    assert to_channels_last.desc("dst") == pf.Desc(src.shape, "s8", "nhwc")
    assert to_channels_last.desc("dst") == pf.Desc.of(to_channels_last(src))
    layer = pf.Matmul(pf.Desc((None, 5), "f32"), sample((5, 7)))
    assert layer.desc("dst").shape == (None, 7)


@pytest.mark.parametrize("byte_order", ["=", "S"])
def test_a_bound_call_reads_current_values_into_one_result(byte_order):
    src, weights = sample((6, 20)).astype(np.dtype("f").newbyteorder(byte_order)), sample((20, 33))
    run = pf.Matmul(pf.Desc.of(src), pf.Desc.of(weights)).bind(src, weights)
    result = run()
    src += 1
    weights *= 2
    assert run() is result
    assert_same(result, src @ weights)


def test_a_bound_call_may_feed_itself():
    state, step = sample((8, 8)), sample((8, 8), seed=1)
    wanted = state @ step @ step
    run = pf.Matmul(pf.Desc.of(state), step).bind(state, out=state)
    run()
    assert_same(run(), wanted)


def test_a_bound_call_keeps_what_it_needs_alive():
    shape = (300, 300)
    run = pf.Binary(pf.Desc(shape, "f32"), sample(shape, seed=1), "add").bind(sample(shape))
    gc.collect()
    squatters = [np.full(shape, np.nan, np.float32) for _ in range(8)]
    assert_same(run(), sample(shape) + sample(shape, seed=1))
    assert np.isnan(squatters).all()


def test_a_pickle_opens_on_another_instruction_set(configuration):
    src, weights = sample((9, 70)), sample((70, 100))
    with type(configuration)().selected():
        stored = pickle.dumps(pf.Matmul(pf.Desc.of(src), weights))
    assert_same(pickle.loads(stored)(src), src @ weights)


def test_a_custom_post_op_is_pickled_without_its_function():
    src = sample((20,))
    cube = pf.Reorder(pf.Desc.of(src), post_ops=[pf.post.custom(lambda x: x * x * x)])
    assert_same(pickle.loads(pickle.dumps(cube))(src), src**3)


def test_a_primitive_explains_itself():
    layer = pf.Matmul(pf.Desc((64, 64), "f32"), sample((64, 64)))
    schedule = layer.implementation.rpartition(":")[2]
    assert schedule
    assert schedule in layer.explain()
    assert "float" in layer.source()
