"""8-bit weights without their zeros."""

import hashlib
import pickle
from dataclasses import replace

import numpy as np
import pytest

import primforge as pf
from tests.support.compare import (
    ENGINE,
    Operand,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.encodings import beside_a_guard, packed_call, packed_matmuls
from tests.support.guarded import guarded
from tests.support.strategies import cases

ON_CPU = ENGINE == "cpu"
X, W = sample((3, 70), "u8", "bits"), sample((70, 37), "s8", "sparse")
DESC = pf.Desc.packed(W.shape, "s8")
PRODUCT = X.astype(np.int32) @ W.astype(np.int32)


def packed(weights, nnz=None):
    return pf.reorder(weights, layout=pf.Desc.packed(weights.shape, weights.dtype, nnz))


@cases(6, packed_matmuls())
def test_any_source_and_attributes(call):
    check(call)


def test_every_instruction_set_is_exact_and_keeps_to_its_memory(configuration):
    # A few rows have the weights expanded in registers, where the processor can do that.
    for rows, at_end in [(3, True), (9, True), (9, False)][: 3 if ON_CPU else 1]:
        call = packed_call(rows, 131, 149, "s8", at_end, weights_zero_point=-3)
        with guarded(at_end) as seen:
            check(replace(call, configuration=configuration))
        assert ("expanding_product" if ON_CPU else "expansion") in seen


@pytest.mark.skipif(not ON_CPU, reason="a device has no slabs and no threads to set")
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 2101, 581), (300, 2101, 581), (600, 90, 9)]
)
def test_many_slabs_chunks_and_blocks_of_rows(rows, depth, columns):
    check_on_any_threads(packed_call(rows, depth, columns))


def test_floats_take_scales_by_group():
    scale = Operand((4, 75), fill="powers")
    check(packed_call(2, 128, 75, "f32", weights_scale=scale, bias=Operand((75,))))


@pytest.mark.parametrize("shape", [(70, 37), (2, 3, 5, 17), (1, 1), (0, 4), (4, 0), (1100, 3900)])
@pytest.mark.parametrize("dtype", ["s8", "f8_e5m2"])
def test_packing_keeps_every_bit(shape, dtype):
    weights = sample(shape, "s8", "sparse").view(sample((), dtype).dtype)
    tensor = packed(weights)
    assert tensor.desc == pf.Desc.packed(shape, dtype, np.count_nonzero(weights.view(np.int8)))
    for values in (tensor.numpy(), np.asarray(tensor), pf.reorder(tensor).numpy()):
        assert (values.dtype, values.shape) == (weights.dtype, shape)
        assert values.tobytes() == weights.tobytes()


@pytest.mark.parametrize(("zeros", "share"), [(0.5, 0.64), (0.9, 0.24), (1, 0.14), (0, 1.14)])
def test_it_takes_a_bit_for_each_weight_and_a_byte_for_each_value(zeros, share):
    weights = (np.random.default_rng(0).random((512, 256)) >= zeros).astype(np.int8)
    layer = pf.Matmul(pf.Desc((1, 512), "u8"), packed(weights))
    held = sum(each.array.nbytes for each in layer._definition.constants.values())
    assert (
        (share - 0.02) * weights.size < held == layer.desc("weights").nbytes < share * weights.size
    )


def test_the_form_never_changes():
    """Pickles hold it. One small case is spelt out, and the digest stands for a larger one."""
    weights = np.zeros((5, 2), np.int8)
    weights[0, 0], weights[1, 1], weights[4, 0] = 7, -1, 9
    words = np.array([0, 1 | 1 << 5, 1], "<u8")
    assert packed(weights).buffers[
        0
    ].numpy().tobytes() == words.tobytes() + b"\x07\xff\x09" + bytes(64)
    larger = (np.arange(2 * 70 * 37).reshape(2, 70, 37) ** 2 % 7 // 2).astype(np.int8)
    assert hashlib.sha256(packed(larger).buffers[0].numpy()).hexdigest()[:16] == "1632c5553e3be79f"


def test_a_reorder_converts_and_quantizes_on_the_way():
    assert_same(pf.reorder(W / 4, layout=DESC, dst_scale=0.25), W)
    got, wanted = (pf.quantize(W / 4, "s8", (-1, 1), layout=each) for each in (DESC, None))
    assert got.dst.desc.encoding == "packed"
    assert_same(got.dst, wanted.dst)
    assert_same(got.scale, wanted.scale)


def test_a_bound_call_sees_weights_that_are_packed_again():
    layer = pf.Matmul(pf.Desc.of(X), pf.Desc.packed(W.shape, "s8", W.size))
    weights = pf.Tensor(layer.desc("weights"))
    run = layer.bind(X, weights)
    assert not np.any(run())
    assert pf.reorder(W, out=weights) is weights
    assert_same(run(), PRODUCT)
    pf.reorder(-W.astype(np.int32), out=weights, post_ops=[pf.post.sum()])
    assert not np.any(run())


def test_a_buffer_of_rubbish_leads_nowhere_else(configuration):
    desc = pf.Desc.packed(W.shape, "s8", 5)
    stored = beside_a_guard(np.zeros(desc.nbytes, np.uint8))
    with configuration.selected(), guarded(at_end=True):
        weights = pf.Tensor(desc, stored)
        assert not np.any(pf.matmul(X, weights))
        stored[:] = 0xFF  # After the check.
        result = pf.matmul(X, weights)
    # Every weight is said to be there, and every byte that can be reached is -1.
    assert_same(result, X.astype(np.int32) @ np.full(W.shape, -1, np.int32))
    with pytest.raises(pf.InvalidArgument, match="does not hold such weights"):
        weights.numpy()


@pytest.mark.parametrize("place", [0, 9, 60, None])
def test_a_buffer_that_contradicts_itself_is_refused(place):
    """A segment's start, a mask, or dense weights that were taken for a buffer."""
    good, out = packed(W, 1500), np.full(PRODUCT.shape, 7, np.int32)
    stored = good.buffers[0].numpy().copy() if place is not None else np.tile(W, 2).ravel()
    stored[place or 0] ^= 1
    bad, layer = pf.Tensor(good.desc, stored), pf.Matmul(pf.Desc.of(X), DESC)
    *_, state = pf.Matmul(pf.Desc.of(X), good).__reduce__()
    state["tensors"]["weights"] = bad.buffers[0]
    for call in (
        lambda: pf.matmul(X, bad, out=out),
        lambda: layer(X, bad, out=out),
        lambda: layer.bind(X, bad, out=out),
        lambda: pf.Matmul(pf.Desc.of(X), bad),
        lambda: pf.reorder(bad),
        lambda: object.__new__(pf.Matmul).__setstate__(state),
    ):
        with pytest.raises(pf.InvalidArgument, match=r"(weights|src) is Desc.packed.*its buffer"):
            call()
    assert (out == 7).all()
    assert_same(layer(X, pf.reorder(W, out=bad)), PRODUCT)


def test_unpacked_weights_are_row_major():
    assert pf.reorder(packed(W)).desc == pf.Desc(W.shape, "s8")
    assert pf.reorder(packed(W), layout="ba").desc == pf.Desc(W.shape, "s8", "ba")


def test_scales_have_their_own_out_which_a_lack_of_room_leaves_alone():
    wanted, outs = pf.quantize(W / 4, "s8", (-1, 1)), {"scale": np.zeros((1, 37), np.float32)}
    with pytest.raises(pf.InvalidArgument, match="no room"):
        pf.quantize(W / 4, "s8", (-1, 1), layout=pf.Desc.packed(W.shape, "s8", 3), out=outs)
    assert not outs["scale"].any()
    got = pf.quantize(W / 4, "s8", (-1, 1), layout=DESC, out=outs)
    assert got.scale is outs["scale"]
    assert_same(got.scale, wanted.scale)
    assert_same(got.dst, wanted.dst)


MISTAKES = {
    "numbers of 8 bits": lambda: pf.Desc.packed((4, 4), "f32"),
    "every size is fixed": lambda: pf.Desc.packed((None, 4), "s8"),
    "one column": lambda: pf.Desc.packed((4,), "s8"),
    "nnz is 17": lambda: pf.Desc.packed((4, 4), "s8", 17),
    "nnz is -1": lambda: pf.Desc.packed((4, 4), "s8", -1),
    "Give nnz": lambda: pf.Tensor(DESC),
    "buffer has 9 bytes": lambda: pf.Tensor(packed(W).desc, bytes(9)),
    "reorder: src has .* not 0.*larger nnz": lambda: packed(W, 3),
    "transpose those": lambda: pf.reorder(W.T, layout=DESC),
    "out is not packed": lambda: pf.reorder(W, layout=DESC, out=W.copy()),
    "quantize: dtype is u8 and the result is to be": lambda: pf.quantize(W, "u8", layout=DESC),
    "out is missing": lambda: pf.reorder(W, layout=DESC, post_ops=[pf.post.sum()]),
    "out is read-only": lambda: pf.reorder(W, out=pf.Tensor(packed(W).desc, bytes(W.size * 2))),
    "reorder: src is None": lambda: pf.reorder(None, layout=DESC),
    "no other views": lambda: DESC.reshape(-1),
    r"src is \(3, 69\) and weights is \(70, 37\)": lambda: pf.matmul(X[:, 1:], packed(W)),
    "has no values": lambda: pf.matmul(X, DESC),
    r"weights is a ndarray.*pf.reorder": lambda: pf.Matmul(pf.Desc.of(X), DESC)(X, W),
    "was made for Desc.packed": lambda: pf.Matmul(pf.Desc.of(X), DESC)(X, packed(W[:, 1:])),
}
REFUSALS = {
    "only weights may be packed": lambda: pf.matmul(packed(W), W.T),
    "only with a dense src": lambda: pf.matmul(
        pf.Tensor(pf.Desc.grouped((3, 70), "u8", 1)), packed(W[None])
    ),
    "Make src dense": lambda: pf.matmul(pf.Tensor(pf.Desc.coo((3, 70), "u8", 0)), packed(W)),
    r"eltwise: .*pf.reorder\(tensor\)": lambda: pf.eltwise(packed(W), "abs"),
    "inner_product: .* is packed": lambda: pf.inner_product(X, packed(W.T)),
    "the function reorder": lambda: pf.Reorder(pf.Desc.of(W), layout=DESC),
}


@pytest.mark.parametrize("message", MISTAKES | REFUSALS)
def test_a_mistake_is_explained(message):
    with pytest.raises(
        pf.InvalidArgument if message in MISTAKES else pf.Unsupported, match=message
    ):
        (MISTAKES | REFUSALS)[message]()


def test_tensors_and_primitives_are_pickled_without_their_zeros():
    weights = np.eye(300, dtype=np.int8)
    tensor, source = packed(weights), sample((2, 300), "u8")
    stored = pickle.dumps(pf.Matmul(pf.Desc.of(source), tensor))
    assert len(stored) < weights.size // 6
    assert b"primforge.api" not in stored
    assert_same(pickle.loads(stored)(source), source.astype(np.int32))
    layer, again = pickle.loads(pickle.dumps((pf.Matmul(pf.Desc.of(X), DESC), packed(W))))
    assert f"weights: {DESC!r}" in layer.explain()
    assert_same(layer(X, again), PRODUCT)


def test_a_pickle_whose_buffer_is_too_short_is_refused():
    *_, state = pf.Matmul(pf.Desc.of(X), packed(W)).__reduce__()
    tensors = state["tensors"] | {"weights": pf.asarray(np.zeros(9, np.int8))}
    with pytest.raises(pf.InvalidArgument, match="damaged"):
        object.__new__(pf.Matmul).__setstate__(state | {"tensors": tensors})


def test_packed_weights_move_between_engines(device):
    there = pf.asarray(packed(W), device)
    for weights in (there, pf.reorder(pf.asarray(W, device), layout=DESC)):
        assert (weights.engine, weights.desc) == (pf.Engine(device), packed(W).desc)
        assert_same(pf.matmul(X, weights), PRODUCT)
    assert_same(pf.matmul(X, pf.asarray(there, "cpu")), PRODUCT)
    assert_same(pf.Matmul(pf.Desc.of(X), there)(X), PRODUCT)
    assert_same(there, W)


def test_a_packed_result_may_be_named_in_a_dict():
    quantized = pf.quantize(np.eye(8), "s8", layout={"dst": pf.Desc.packed((8, 8), "s8")})
    assert quantized.dst.desc.encoding == "packed"
    assert quantized.dst.numpy().tolist() == (np.eye(8) * 127).tolist()


def test_a_pointer_may_lead_to_packed_weights_and_not_to_groups():
    packed = pf.reorder(np.eye(8, dtype=np.int8), layout=pf.Desc.packed((8, 8), "s8"))
    raw = np.array(packed.buffers[0])
    borrowed = pf.Tensor.from_pointer(packed.desc, raw.ctypes.data, raw.nbytes, owner=raw)
    assert borrowed.numpy().tolist() == np.eye(8).tolist()
    with pytest.raises(pf.InvalidArgument, match="several buffers"):
        pf.Tensor.from_pointer(pf.Desc.grouped((2, 2), "f32", 1), raw.ctypes.data, raw.nbytes)
