"""Whatever is passed, a call gives the right answer or a `pf.Error`, and the process lives."""

import collections
import copy
import gc
import inspect
import itertools
import os
import pickle
import time

import numpy as np
import pytest

import primforge as pf
from primforge.api.operations import BACKWARD
from tests.support import hostile, spoiling
from tests.support.compare import assert_same, sample
from tests.support.hostile_objects import sparse_matrix, sparse_parts
from tests.support.junk import Fickle, fail, with_methods
from tests.support.spoiling import PRIMITIVES, class_of, parameters_of, unwritten, valid_call

SEED = os.environ.get("PRIMFORGE_TEST_SEED", "0")
EXAMPLES = float(os.environ.get("PRIMFORGE_TEST_EXAMPLES", "1"))
SQUARE = pf.Desc((4, 4), "f32")


def test_the_fuzz_covers_every_public_primitive():
    public = {name: getattr(pf, name) for name in pf.__all__}
    classes = {each for each in public.values() if hasattr(each, "bind")}
    functions = {
        name
        for name, each in public.items()
        if inspect.isfunction(each) and "options" in inspect.signature(each).parameters
    }
    # It is a reorder, and test_quantize.py spoils the parameters that it adds.
    functions, classes = functions - {"quantize"}, classes - {pf.Quantize}
    # test_backward.py and test_rnn.py spoil these.
    names = {*PRIMITIVES, *BACKWARD, "rnn"}
    assert (functions, classes) == (names, set(map(class_of, names)))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_call_that_gets_spoiled_is_valid_for_the_function_and_the_class(name):
    assert [*inspect.signature(class_of(name)).parameters][:-1] == list(parameters_of(name))
    arguments = valid_call(name)[0]
    assert hostile.judge(name, arguments, lambda given: getattr(pf, name)(**given))
    assert hostile.judge(name, arguments, lambda given: class_of(name)(**given)())


def test_the_fuzz_notices_a_wrong_answer_and_a_refusal_that_wrote():
    def write_and_refuse(given):
        given["out"][0] = 0
        raise pf.InvalidArgument

    arguments = {"src": sample((4, 4)), "out": unwritten((4, 4))}
    with pytest.raises(AssertionError, match="are wrong"):
        hostile.judge("reorder", arguments, lambda given: given["out"])
    with pytest.raises(AssertionError, match="wrote"):
        hostile.judge("reorder", arguments, write_and_refuse)


def test_invalid_calls_are_refused_or_answered_rightly():
    count = max(100, int(2500 * EXAMPLES))
    counts = hostile.invalid_calls(count, SEED)
    assert counts["refused"] + counts["answered"] == count
    assert counts["refused"] > counts["answered"] > 0


def test_invalid_calls_on_a_device(device):
    """Of one primitive, and mostly refused: each new kernel takes a second to build."""
    spoilers = {spoiling.wrong_out: 5, spoiling.wrong_place: 1, spoiling.junk_in_a_parameter: 3}
    answers = collections.Counter()
    for seed in (f"{SEED}:{number}" for number in range(150)):
        where = {"name": "reorder", "engine": device}
        answers[hostile.one_call(seed, hostile.call_a_primitive, **where)] += 1
        answers[hostile.one_call(seed, hostile.call_a_function, spoilers=spoilers, **where)] += 1
    assert answers[False] > answers[True]


# Faults that the fuzz, or reading for it, found.


def test_an_object_is_asked_for_its_memory_once():
    src = sample((4, 4))
    assert_same(pf.binary(src, Fickle(), "sub"), src - 1)
    assert_same(pf.binary(src, pf.asarray(np.float32([2])), "sub"), src - 2)


@pytest.mark.parametrize(("dtype", "strides"), [("=f4", (2, 2)), ("=f4", (18, 2)), (">f4", (0, 4))])
def test_an_out_that_is_written_through_a_copy_may_not_overlap_itself(dtype, strides):
    memory = unwritten(64, dtype)
    out = np.lib.stride_tricks.as_strided(memory, (4, 4), strides)
    for enter in (pf.reorder, pf.Reorder(SQUARE).bind):
        with pytest.raises(pf.InvalidArgument, match=r"out .* overlap"):
            enter(sample((4, 4)), out=out)
    assert (memory == 7).all()


def test_an_out_that_gives_numpy_a_copy_is_refused_and_one_that_shares_is_written():
    held = np.zeros(2)
    for out in (collections.deque(held), with_methods(__array__=lambda *_, **__: held.copy())):
        with pytest.raises(pf.InvalidArgument, match="out"):
            pf.reorder(np.ones(2), out=out)
    pf.reorder(np.ones(2), out=with_methods(__array__=lambda *_, **__: held))
    assert held.tolist() == [1, 1]


def test_a_name_is_its_characters_whatever_its_class_says():
    src = sample((4, 4))
    posing = with_methods(str, "junk", __eq__=lambda *_: True, __hash__=lambda _: hash("relu"))
    with pytest.raises(pf.InvalidArgument, match="algorithm"):
        pf.eltwise(src, posing)
    assert_same(pf.eltwise(src, with_methods(str, "abs", __str__=fail, __eq__=fail)), abs(src))


@pytest.mark.parametrize(
    "axes",
    [itertools.count(), range(10**15), 10**5000, with_methods(__index__=fail, __repr__=fail)],
    ids=["endless", "long", "unprintable", "failing"],
)
def test_axes_that_cannot_be_listed_or_shown(axes):
    with pytest.raises(pf.InvalidArgument, match="axes"):
        pf.reduction(sample((4, 4)), "sum", axes)


def test_surplus_scales_are_not_ignored():
    src, scale = sample((4, 4)), pf.Desc((), "f32")
    total = pf.Sum([SQUARE, SQUARE], src_scale=[scale, scale])
    assert_same(total([src, src], src_scale=[1.0, 2.0]), 3 * src + 0)
    with pytest.raises(pf.InvalidArgument, match="src_scale"):
        total([src, src], src_scale=[1.0, 2.0, 3.0])


@pytest.mark.parametrize("step", [1, -1])
def test_a_scale_that_is_given_twice_is_not_ignored(step):
    scales = [("src_scale", 2.0), ("src1_scale", 3.0)]
    with pytest.raises(pf.InvalidArgument, match="src1_scale is given twice"):
        pf.sum([sample((4, 4))] * 2, **dict(scales[::step]))


def _opened(kind, state):
    made = object.__new__(kind)
    made.__setstate__(state)
    return made


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (pf.Desc, (1, "f32", (4,), "placed", ((1, (), 0, 0),), -4096)),
        (pf.Desc, (1, "f32", (4,), "placed", ((-1, (), 0, 0),), 0)),
        (pf.Desc, (1, "f32", (4,), "placed", ((1, (), 0, -3),), 0)),
        (pf.Desc, (1, "f32", (4, 4), "arranged", (0, 0), ())),
        (pf.Tensor, (1, SQUARE, "cpu", b"\1")),
        (pf.post.Step, (1, "custom", ((("input", 0), ("neg", 1)),), {})),
        (pf.post.Step, (1, "binary", ("add",), {})),
    ],
)
def test_a_damaged_pickle(kind, state):
    with pytest.raises(pf.InvalidArgument, match="damaged"):
        _opened(kind, state)


@pytest.mark.parametrize(
    "damage",
    [{"scaling": range(10**15)}, {"permissions": (range(10**15),)}, {"permissions": range(10**15)}],
)
def test_an_endless_part_of_a_pickle_is_not_unpacked(damage):
    state = pf.Reorder(pf.Desc((2, 3), "f32")).__getstate__()
    with pytest.raises(pf.InvalidArgument, match="range in place of a tuple"):
        _opened(pf.Reorder, state | damage)


def test_a_damaged_pickle_cannot_bring_unchecked_indices_or_lose_a_tensor():
    state = pf.Matmul(sparse_matrix("csr", sparse_parts("csr")), SQUARE).__reduce__()[2]
    dense = pf.Matmul(SQUARE, SQUARE).__getstate__()
    for damaged in (
        state | {"parameters": ("weights",)},
        dense | {"operation": "sparse_matmul"},
        dense | {"tensors": dense["tensors"] | {"bais": SQUARE}},
    ):
        with pytest.raises(pf.InvalidArgument, match="damaged"):
            _opened(pf.Matmul, damaged)


def test_every_function_of_a_custom_post_op_survives_the_check_of_a_pickle():
    def use_all(x):
        unary = [getattr(pf.math, name) for name in ("expm1", "log1p", "erf", "floor", "exp")]
        chosen = ~((x > 0) & (x >= 1) | (x < 2) ^ (x <= 3)) | (x == 4) | (x != 5)
        value = pf.math.where(chosen, -x, pf.math.clip(x, 0, 1)) ** x / (x - 1) * np.nan
        return sum(function(value) for function in unary)

    step = pf.post.custom(use_all)
    assert pickle.loads(pickle.dumps(step)).__getstate__() == step.__getstate__()


# A bound call.


def _bound_addition(dtype="=f4"):
    """Large enough that freed memory goes back to the system."""
    src, out = np.ones((512, 512), dtype), np.zeros((512, 512), np.float32)
    return pf.Binary(pf.Desc((512, 512), "f32"), 1.0, "add").bind(src, out=out), src, out


@pytest.mark.parametrize("dtype", ["=f4", ">f4"])
def test_a_bound_call_outlives_its_arrays(dtype):
    run = _bound_addition(dtype)[0]
    gc.collect()
    litter = [np.full((512, 512), 9, np.float32) for _ in range(4)]
    assert (run() == 2).all()
    assert all((each == 9).all() for each in litter)


@pytest.mark.parametrize("refcheck", [True, False])
def test_the_arrays_of_a_bound_call_cannot_be_resized_until_it_is_dropped(refcheck):
    run, src, out = _bound_addition()
    for array in (src, out):
        with pytest.raises(ValueError, match="resize"):
            array.resize(1, refcheck=refcheck)
    assert (run() == 2).all()
    del run
    src.resize(1, refcheck=False)
    assert src.shape == (1,)


def test_the_array_under_a_view_or_a_tensor_cannot_be_resized():
    first, second = np.ones((8, 4), np.float32), np.ones((4, 4), np.float32)
    run, tensor = pf.Reorder(SQUARE).bind(first[:4]), pf.asarray(second)
    for array in (first, second):
        with pytest.raises(ValueError, match="resize"):
            array.resize(1, refcheck=False)
    assert_same(run(), tensor.numpy())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda array: setattr(array, "shape", (2, -1)),
        lambda array: setattr(array, "dtype", np.uint8),
        lambda array: array.setflags(write=False),
    ],
    ids=["shape", "dtype", "flags"],
)
def test_a_bound_call_keeps_its_view_when_the_array_objects_change(change):
    run, src, out = _bound_addition()
    source, result = src.view(), out.view()
    change(src)
    change(out)
    source[...] = 4
    run()
    assert (result == 5).all()


@pytest.mark.parametrize("encoding", ["csr", "coo"])
def test_a_bound_call_ignores_sparse_indices_that_change_later(encoding):
    parts, other = sparse_parts(encoding), sample((4, 4))
    matrix = sparse_matrix(encoding, parts)
    wanted, run = matrix.numpy() @ other, pf.Matmul(matrix.desc, SQUARE).bind(matrix, other)
    parts[0] *= 2
    parts[1][:] = parts[2][:] = 2**31 - 1
    assert_same(run(), 2 * wanted)


@pytest.mark.parametrize("dtype", ["=f4", ">f4"])
def test_a_bound_call_keeps_as_many_sparse_values_as_it_has_indices(dtype):
    sparse = pytest.importorskip("scipy.sparse")
    matrix, other = sparse.csr_array(sample((4, 4))), sample((4, 4)).astype(dtype)
    matrix.data = matrix.data.copy()
    wanted = (matrix.toarray() @ other).astype(np.float32)
    run = pf.Matmul(pf.Desc.csr((4, 4), "f32"), SQUARE).bind(matrix, other)
    with pytest.raises(ValueError, match="resize"):
        matrix.data.resize(1, refcheck=False)
    assert_same(run(), wanted)


# Limits.


def _with_steps(count):
    def negate(x):
        for _ in range(count - 1):
            x = -x
        return x

    return pf.post.custom(negate)


ROW = np.ones(1, np.float32)
LIMITS = {
    "rank of a description": (32, lambda count: pf.Desc((1,) * count, "f32")),
    "rank of an array": (32, lambda count: pf.reorder(ROW.reshape((1,) * min(count, 64)))),
    "post-ops": (64, lambda count: pf.reorder(ROW, post_ops=[pf.post.eltwise("abs")] * count)),
    "steps of a custom post-op": (512, _with_steps),
    "sources of a sum": (65_536, lambda count: pf.sum([ROW] * count)),
    "sources of a concat": (65_536, lambda count: pf.Concat([ROW] * count, 0)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_what_is_over_a_limit_is_refused_at_once(name):
    limit, use = LIMITS[name]
    assert use(min(limit, 512)) is not None
    for count in (limit + 1, 1_000_000):
        start = time.process_time()
        with pytest.raises(pf.InvalidArgument, match=f"{limit:,}"):
            use(count)
        assert time.process_time() - start < 1


# No text from a user reaches generated source.

MARKER = "zq_marker"


def _marked_function(x):
    return x * 2


_marked_function.__name__ = _marked_function.__qualname__ = _marked_function.__doc__ = MARKER


def _disguised(text):
    """The right characters, which turn into the marker wherever they are printed or joined."""
    methods = ("__str__", "__repr__", "__format__", "__add__", "__radd__", "lower")
    return with_methods(str, text, **dict.fromkeys(methods, lambda *_: MARKER))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_marker_in_any_parameter_is_refused(name):
    arguments = valid_call(name)[0]
    for key in [*parameters_of(name), *spoiling.KEYWORDS, MARKER, f"{MARKER}_scale"]:
        for text in (MARKER, f"f32 {MARKER}", f'ab"; {MARKER}', {MARKER: "f32"}):
            with pytest.raises(pf.Error):
                class_of(name)(**arguments | {key: text})


def _assert_no_marker_in_source(name, engine):
    arguments, shape = valid_call(name)
    steps = [
        pf.post.custom(_marked_function),
        pf.post.eltwise(_disguised("relu")),
        pf.post.binary(_disguised("add"), 1.0),
    ]
    names = {"layout": "abcd"[: len(shape)], "engine": engine, "fpmath": "strict"}
    arguments |= names | {"accumulation": "strict", "dtype": {_disguised("dst"): _disguised("f32")}}
    given = {
        key: _disguised(each) if type(each) is str else each for key, each in arguments.items()
    }
    run_time = pf.Desc((None,), _disguised("f32"))  # It spares compiling the kernel.
    primitive = type(MARKER, (class_of(name),), {})(**given, post_ops=steps, dst_scale=run_time)
    for each in (primitive, copy.copy(primitive)):
        assert each.source()
        assert MARKER not in each.source()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_marker_in_what_is_accepted_never_reaches_the_source(name):
    _assert_no_marker_in_source(name, "cpu")


def test_a_marker_never_reaches_the_source_for_a_device(device):
    _assert_no_marker_in_source("eltwise", device)
