"""Products of grouped tensors: rows shared out among experts, or the depth among results."""

import copy
import pickle
import threading
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import primforge as pf
from primforge.api import dispatch
from primforge.api.operations import OPERATIONS
from primforge.bench import reference
from primforge.targets import device_program
from primforge.targets.cpu import program
from tests.support.compare import (
    ENGINE,
    Blocked,
    Call,
    Operand,
    Strided,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.encodings import Grouped, beside_a_guard, grouped_call, grouped_matmuls
from tests.support.guarded import guarded
from tests.support.strategies import cases

ON_CPU = ENGINE == "cpu"
OUT_BY_IN = Strided((0, 2, 1))
# On both sides of each length at which another kernel takes over.
SIZES = (1, 0, 3, 4, 5, 0, 6, 7, 12, 13, 16, 17, 70, 0)


def grouped(values, ends, axis=0):
    return pf.Tensor(pf.Desc.grouped(values.shape, values.dtype, len(ends), axis), (values, ends))


def by_expert(x, w, ends):
    result = np.zeros((len(x), w.shape[2]), np.float32)
    for expert, run in enumerate(map(slice, [0, *ends], ends)):
        result[run] = x[run] @ w[expert]
    return result


X, W, ENDS = sample((20, 9)), sample((3, 9, 11)), np.int32([2, 2, 20])
DESC = pf.Desc.grouped(X.shape, "f32", 3)


@cases(6, grouped_matmuls(0))
def test_groups_of_rows(call):
    check(call)


@cases(4, grouped_matmuls(1))
def test_groups_of_the_depth(call):
    check(call)


def factor(*shape, dtype="f32"):
    return Operand(shape, dtype, "powers", role="constant")


TUNED = {
    "packed_product": grouped_call(SIZES, 37, 75, spare=2),
    "direct_product": grouped_call(SIZES, 37, 75, weights={"role": "fixed"}),
    "dot_product": grouped_call(SIZES, 131, 23, weights={"role": "fixed", "placement": OUT_BY_IN}),
    "decoding_product": grouped_call(
        SIZES, 64, 75, weights={"dtype": "u4"},
        weights_scale=factor(len(SIZES), 2, 75),
        weights_zero_point=Operand((len(SIZES), 2, 75), "u4"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TUNED)
def test_each_group_runs_on_a_tuned_product_and_within_its_memory(name):
    for at_end in (True, False)[: 1 + ON_CPU]:
        arguments = {
            key: replace(each, seed=3 - 3 * at_end) for key, each in TUNED[name].arguments.items()
        }
        with guarded(at_end) as seen:
            check(replace(TUNED[name], arguments=arguments))
        assert seen >= ({name} if ON_CPU else {"tiled_product", "fill"})


def test_a_few_rows_of_each_expert_decode_its_weights_in_registers():
    call = grouped_call(
        (1, 0, 2, 4), 96, 41, weights={"dtype": "s4"}, weights_scale=factor(4, 3, 41)
    )
    with guarded(at_end=True) as seen:
        check(call)
    assert "decoding_product" in seen


def test_8_bit_products_are_exact_on_every_instruction_set(configuration):
    call = grouped_call(
        (2, 0, 1), 35, 21, weights={"dtype": "s8", "fill": "bits"}, src_zero_point=7
    )
    source = Operand((3, 35), "s8", "bits")
    check(replace(call, arguments=call.arguments | {"src": source}, configuration=configuration))


@pytest.mark.skipif(not ON_CPU, reason="a device has no threads to set")
def test_long_and_short_groups_give_the_same_bits_on_any_threads():
    call = grouped_call((3, 700, 0, 1, 9, 270), 150, 200, weights={"fill": "normal"})
    check_on_any_threads(call)


@pytest.mark.parametrize("dtype", ["f32", "s8", "s4"])
def test_groups_of_the_depth_may_start_and_end_anywhere(dtype):
    sizes = (1, 0, 2, 37, 8, 5)
    arguments = {
        "src": Operand((19, 56), dtype, placement=Blocked((0, 1))),
        "weights": Operand((56, 35), dtype, placement=Blocked((1, 0))),
        "src_zero_point": 1,
        "weights_zero_point": -2,
        "bias": Operand((6, 1, 35), "s32"),
    }
    with guarded(at_end=True):
        check(Call("matmul", arguments, form=Grouped(sizes, 1, ("src", "weights"))))


def test_an_empty_group_after_a_depth_of_one_reads_its_scale_where_that_is():
    sides = {"src": Operand((5, 1)), "weights": Operand((1, 7)), "src_scale": factor(2, 1, 1)}
    with guarded(at_end=True):
        check(Call("matmul", sides, form=Grouped((1, 0), 1)))


def test_scales_may_have_groups_of_rows_that_straddle_the_experts():
    scale = factor(5, 2)
    out = Operand((20, 7), "s4", placement=Blocked((0, 1)))
    check(grouped_call((3, 0, 15, 1), 8, 7, spare=1, src_scale=scale, out=out))


def test_dropout_counts_the_elements_of_the_whole_result():
    check(grouped_call((2, 1), 9, 11, dropout=reference.Dropout(0.5, 7)))


def test_scales_may_be_computed():
    got = pf.matmul(grouped(X, ENDS), W, dtype="s8", dst_scale=pf.Dynamic(-1))
    wanted = pf.quantize(by_expert(X, W, ENDS), "s8", -1)
    assert_same(got.dst, wanted.dst)
    assert_same(got.scale, wanted.scale)


def test_new_ends_compile_and_plan_nothing():
    layer = pf.Matmul(DESC, W)
    layer(grouped(X, ENDS))
    caches = program._kernels, device_program._kernels, dispatch._prepared
    before = [len(each.recent) for each in caches]
    for ends in ([0, 0, 0], [20, 20, 20], [1, 7, 19], [5, 10, 15]):
        assert_same(layer(grouped(X, np.int32(ends))), by_expert(X, W, ends))
    assert [len(each.recent) for each in caches] == before


def test_the_rows_may_be_left_to_run_time():
    layer = pf.Matmul(pf.Desc.grouped((None, 9), "f32", 3), W)
    for rows in (20, 2, 0):
        ends = [0, rows // 2, rows]
        assert_same(
            layer(pf.Tensor(layer.desc("src"), (X[:rows], ends))), by_expert(X[:rows], W, ends)
        )


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_a_bound_call_reads_and_checks_the_current_ends(index):
    x, ends = X.copy(), ENDS.astype(index)
    run = pf.Matmul(DESC, W).bind(grouped(x, ends))
    assert_same(run(), by_expert(x, W, ends))
    x *= 2
    ends[:] = 7, 8, 15
    assert_same(result := run(), by_expert(x, W, ends))
    x += 1
    ends[1] = 1 << 30
    with pytest.raises(pf.InvalidArgument, match="matmul: src has ends that have 1,073,741,824"):
        run()
    ends[1] = 8
    assert_same(result, by_expert(x - 1, W, ends))
    assert_same(run(), by_expert(x, W, ends))


@pytest.mark.parametrize(
    ("ends", "problem"),
    [
        ([5, 4, 20], "fall from 5 to 4 at group 1"),
        ([-1, 4, 20], "have -1 at group 0"),
        ([0, 4, 21], "have 21 at group 2"),
        ([0, 4, 2**32 + 20], "have 4,294,967,316 at group 2"),
    ],
)
def test_wrong_ends_are_refused_before_anything_is_written(ends, problem):
    source, out = grouped(X, np.array(ends)), np.full((20, 11), 7, np.float32)
    layer = pf.Matmul(DESC, W)
    for call in (
        lambda: pf.matmul(source, W, out=out),
        lambda: layer(source, out=out),
        lambda: layer.bind(src=source, out=out),
        lambda: pf.Matmul(source, pf.Desc.of(W)),
    ):
        with pytest.raises(pf.InvalidArgument, match=f"src has ends that {problem}.*20.*cumsum"):
            call()
    assert (out == 7).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_kernels_keep_to_their_tensors_whatever_the_ends_turn_into(axis):
    """As if another thread had written them between the check and the kernel."""
    x, w = beside_a_guard(X.ravel()).reshape(X.shape), beside_a_guard(W.ravel()).reshape(W.shape)
    sides = {"src": x.T, "weights": x} if axis else {"src": x, "weights": w}
    with guarded(at_end=True):
        for ends in ([2**31 - 1, -(2**31), 21], [-5, 19, 3], [30, 30, 30]):
            tensors = sides | {"ends": beside_a_guard(np.int32(ends))}
            result = dispatch.call(OPERATIONS["grouped_matmul"], (axis,), tensors, {})
    # The last are held to the size of the axis, so the first group has all of it.
    assert_same(result[0] if axis else result, X.T @ X if axis else X @ W[0])


@pytest.mark.skipif(not ON_CPU, reason="a device reads its own copy")
def test_ends_that_another_thread_spoils_do_no_harm():
    x, ends, stop = sample((600, 9)), np.int32([1, 9, 600]), threading.Event()
    run = pf.Matmul(pf.Desc.grouped(x.shape, "f32", 3), W).bind(grouped(x, ends))

    def spoil():
        while not stop.is_set():
            ends[1] = 1 << 30
            ends[1] = 9

    thread = threading.Thread(target=spoil)
    thread.start()
    try:
        for _ in range(20):
            try:
                assert_same(run()[0], x[0] @ W[0])
            except pf.InvalidArgument:
                continue
    finally:
        stop.set()
        thread.join()
    assert_same(run(), by_expert(x, W, ends))


T = np.ascontiguousarray(X.T)
OTHER = grouped(np.zeros((20, 11), np.float32), np.int32([1, 2, 3]))
MISTAKES = {
    "type u64.*dtype=np.int32": lambda: grouped(X, np.cumsum(np.uint8([2, 0, 18]))),
    "values of type u8": lambda: pf.Tensor(
        pf.Desc.grouped(X.shape, "u4", 3), (np.ones(X.shape, np.uint8), ENDS)
    ),
    r"bias is \(3, 12\), so one group's": lambda: pf.matmul(grouped(X, ENDS), W, sample((3, 12))),
    "To vary by group": lambda: pf.Matmul(DESC, W, weights_scale=sample((3, 11))),
    "out has other ends than src": lambda: pf.Matmul(DESC, W, out=OTHER)(grouped(X, ENDS)),
    "matmul: out has other ends": lambda: pf.matmul(grouped(X, ENDS), W, out={"dst": OTHER}),
    "buffer has ends of type f32": lambda: grouped(X, ENDS.astype(np.float32)),
    "buffer has ends of type u8": lambda: grouped(X, ENDS.astype(np.uint8)),
    r"shape \(4,\).*3 integers.*no 0 in front": lambda: pf.Tensor(DESC, (X, [0, 2, 2, 20])),
    "None for its ends": lambda: pf.Tensor(DESC, (X, None)),
    r"two arrays, \(values, ends\)": lambda: pf.Tensor(DESC, X),
    "values of type f64": lambda: pf.Tensor(DESC, (X.astype(float), ENDS)),
    r"values of type f32 and shape \(9, 20\)": lambda: pf.Tensor(DESC, (T, ENDS)),
    "buffer has 36 bytes": lambda: pf.Tensor(DESC, (X[0], ENDS)),
    "two axes": lambda: pf.Desc.grouped((2, 3, 4), "f32", 2),
    "groups is 0": lambda: pf.Desc.grouped((2, 3), "f32", 0),
    "axis names axis 2": lambda: pf.Desc.grouped((2, 3), "f32", 1, 2),
    "no other views": lambda: DESC.permute((1, 0)),
    "other buffers": lambda: grouped(X, ENDS).subtensor((1, 1), (0, 0)),
    r"weights must be \(3, 9, N\)": lambda: pf.matmul(grouped(X, ENDS), W[:2]),
    "swap their last two axes": lambda: pf.Matmul(DESC, W.transpose(0, 2, 1)),
    r"must be \(M, K\) and \(K, N\)": lambda: pf.matmul(grouped(T, ENDS, 1), W),
    "pass dense weights": lambda: pf.matmul(grouped(X, ENDS), grouped(T, [1, 2, 9])),
    "For a bias by row": lambda: pf.matmul(grouped(X, ENDS), W, sample((20, 11))),
    "there are 3 groups": lambda: pf.Matmul(DESC, W, src_scale=sample((2, 1, 1))),
    "weights has other ends than src": lambda: pf.matmul(
        grouped(T, ENDS, 1), grouped(X, [1, 2, 20])
    ),
    "out has other ends": lambda: pf.matmul(
        grouped(X, ENDS), W, out=pf.Tensor(pf.Desc.grouped((20, 11), "f32", 3))
    ),
    "src has other ends than weights": lambda: pf.Matmul(
        grouped(T, ENDS, 1).desc, grouped(X, ENDS)
    )(grouped(T, [1, 2, 20], 1)),
    "has no values": lambda: pf.matmul(DESC, W),
    r"src is a ndarray.*\(values, ends\)": lambda: pf.Matmul(DESC, W)(X),
    "was made for Desc.grouped": lambda: pf.Matmul(DESC, W)(grouped(X, [2, 20])),
    r"src has shape \(19, 9\)": lambda: pf.Matmul(DESC, W)(grouped(X[1:], [2, 2, 19])),
    r"are \(src\), and ends is not one": lambda: pf.Matmul(DESC, W)(grouped(X, ENDS), ends=ENDS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(message):
    with pytest.raises(pf.InvalidArgument, match=message):
        MISTAKES[message]()


def test_a_description_says_what_it_holds():
    assert (DESC.encoding, DESC.groups, DESC.axis, DESC.nbytes) == ("grouped", 3, 0, 732)
    assert DESC.buffers == (pf.Desc((20, 9), "f32"), pf.Desc((3,), "s32"))
    by_depth = pf.Desc.grouped((9, None), "s4", 2, axis=-1)
    assert repr(by_depth) == "Desc.grouped((9, None), 's4', 2, axis=1)"
    assert len({DESC, pf.Desc.grouped((20, 9), np.float32, 3), DESC.buffers[0], by_depth}) == 3
    assert pickle.loads(pickle.dumps(by_depth)) == by_depth
    layer = pf.Matmul(DESC, W)
    assert (layer.desc("src"), layer.desc("dst")) == (DESC, pf.Desc((20, 11), "f32"))
    assert f"src: {DESC!r}" in layer.explain()
    assert "ends" not in repr(layer)


def test_a_tensor_lies_over_its_buffers_and_elsewhere_stands_for_its_values():
    source = grouped(X, ENDS)
    assert [each.data_ptr for each in source.buffers] == [X.ctypes.data, ENDS.ctypes.data]
    assert_same(pf.Tensor(pf.Desc.grouped((9, 20), "f32", 3, 1), (X.tobytes(), ENDS)), T)
    assert_same(pf.eltwise(source, "abs"), abs(X))
    assert_same(np.from_dlpack(source), X)
    assert not pf.Tensor(DESC).numpy().any()
    wanted, out = by_expert(X, W, ENDS), grouped(np.ones((20, 11), np.float32), ENDS)
    assert pf.matmul(source, W, out=out) is out
    assert_same(pf.matmul(source, W, post_ops=[pf.post.binary("mul", out)]), wanted * wanted)
    narrow = X.astype(ml_dtypes.int4)
    assert_same(pf.matmul(grouped(narrow, ENDS), W), wanted)


def test_a_result_may_lie_on_the_source():
    x, w = X.copy(), sample((3, 9, 9))
    pf.matmul(grouped(x, ENDS), w, out=x)
    assert_same(x, by_expert(X, w, ENDS))


def test_the_result_is_of_the_library_of_the_values():
    torch = pytest.importorskip("torch")
    source = pf.Tensor(DESC, (torch.from_numpy(X), torch.tensor([2, 0, 18]).cumsum(0)))
    for result in (pf.matmul(source, W), pf.Matmul(DESC, W)(source)):
        assert isinstance(result, torch.Tensor)
        assert_same(result, by_expert(X, W, ENDS))


def test_naming_the_engine_on_which_the_values_lie_keeps_their_library():
    torch = pytest.importorskip("torch")
    for values in (X, torch.from_numpy(X)):
        source = pf.Tensor(DESC, (values, ENDS), engine="cpu")
        assert type(pf.matmul(source, W)) is type(values)


def test_tensors_and_primitives_are_pickled():
    source = pickle.loads(pickle.dumps(grouped(X, ENDS)))
    layer, fixed = (
        copy.deepcopy(each) for each in (pf.Matmul(DESC, W), pf.Matmul(source, pf.Desc.of(W)))
    )
    assert type(layer).__name__ == "Matmul"
    assert b"primforge.api" not in pickle.dumps((source, layer, fixed))
    for result in (layer(source), fixed(W)):
        assert_same(result, by_expert(X, W, ENDS))
    with pytest.raises(pf.Unsupported, match="bound call"):
        pickle.dumps(layer.bind(source))


@pytest.mark.parametrize(
    "damage",
    [
        {"encoded": (1, {})},
        {"encoded": (1, {"src": pf.Desc((20, 9), "f32")})},
        {"parameters": (1,)},
        {"tensors": {"src": pf.asarray(X), "weights": pf.Desc.of(W), "ends": pf.asarray(ENDS + 1)}},
        {"tensors": {"src": pf.asarray(X), "weights": pf.Desc.of(W)}},
    ],
)
def test_a_damaged_pickle_is_refused(damage):
    *_, state = pf.Matmul(grouped(X, ENDS), pf.Desc.of(W)).__reduce__()
    with pytest.raises(pf.InvalidArgument, match="damaged"):
        object.__new__(pf.Matmul).__setstate__(state | damage)


def test_on_a_device_the_ends_may_lie_there_too(device):
    source = pf.asarray(grouped(X, ENDS.astype(np.int64)), device)
    assert {each.engine for each in source.buffers} == {pf.Engine(device)}
    run = pf.Matmul(DESC, W, engine=device).bind(source)
    assert run().engine == pf.Engine(device)
    for ends in ([2, 2, 20], [9, 10, 17]):
        pf.reorder(np.array(ends), out=source.buffers[1])
        assert_same(run(), by_expert(X, W, ends))
    pf.reorder(np.array([9, 8, 17]), out=source.buffers[1])
    with pytest.raises(pf.InvalidArgument, match="fall from 9 to 8"):
        run()
