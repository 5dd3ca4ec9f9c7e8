"""Dropout and stochastic rounding, in every primitive."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import strategies as st

import primforge as pf
from primforge.bench import reference
from tests.support.catalogue import PRIMITIVES, cases_of_each_primitive
from tests.support.compare import Call, Operand, assert_matches, check, check_on_any_threads, sample

SEEDS = st.sampled_from(
    [0, 7, -1, 2**64 - 1, Operand((), "s32", "varied", role="open"), Operand((), "u8", "varied")]
)
DROPOUTS = st.builds(
    reference.Dropout,
    st.sampled_from([0.5, 0.25, 0.1, 0.0, 1.0, Operand((), "f16", "powers")]),
    SEEDS,
    st.sampled_from([0, 5, 2**40]),
)
ATTRIBUTES = st.one_of(
    st.fixed_dictionaries(
        {"dropout": DROPOUTS}, optional={"rounding": st.builds(reference.Stochastic, SEEDS)}
    ),
    st.fixed_dictionaries({"rounding": st.builds(reference.Stochastic, SEEDS)}),
)
STYLES = ("function", "class", "bound", "pickled")


@cases_of_each_primitive(10, ATTRIBUTES)
def test_against_the_reference(name, data, attributes):
    call = data.draw(PRIMITIVES[name](styles=STYLES))
    check(replace(call, arguments=call.arguments | attributes))


@pytest.mark.parametrize(
    "dtype", ["bf16", "f16", "f8_e4m3", "f8_e5m2", "f4_e2m1", "e8m0", "s8", "u4", "s64"]
)
@pytest.mark.parametrize("source", ["f32", "f64"])
def test_any_bits_round_to_a_neighbour(source, dtype):
    for fill in ("bits", "normal"):
        src = Operand((50_000,), source, fill)
        check(Call("reorder", {"src": src, "dtype": dtype, "rounding": reference.Stochastic(3)}))


def test_threads_draw_the_same_numbers():
    tensors = {"src": Operand((300, 70)), "weights": Operand((70, 260))}
    check_on_any_threads(Call("matmul", tensors | {"dropout": reference.Dropout(0.5, 1)}))


def test_seed_0_is_splitmix64_from_state_0():
    first_outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    for index, word in enumerate(first_outputs):
        uniform = (word >> 40) / 2**24
        for p, kept in ((uniform, True), (uniform + 2**-24, False)):
            result = pf.reorder(np.ones(3, "f"), dropout=pf.Dropout(p, 0), save=True)
            assert result.mask[index] == kept


def test_dropout_keeps_the_mean_and_reports_its_mask():
    ones = np.ones((500, 400), np.float32)
    result = pf.eltwise(ones, "relu", dropout=pf.Dropout(0.25, 1), save=True)
    assert result.mask.dtype == bool
    assert np.array_equal(result.dst, result.mask * np.float32(1 / 0.75))
    assert abs(result.mask.mean() - 0.75) < 0.004
    other = pf.eltwise(ones, "relu", dropout=pf.Dropout(0.25, 2), save=True).mask
    assert abs(np.corrcoef(other.ravel(), result.mask.ravel())[0, 1]) < 0.01


def test_an_offset_lets_a_shard_draw_its_part_of_the_mask():
    x = sample((8, 33), fill="positive")
    whole = pf.reorder(x, dropout=pf.Dropout(0.5, 9))
    assert np.array_equal(pf.reorder(x[5:], dropout=pf.Dropout(0.5, 9, 5 * 33)), whole[5:])


def test_a_dropped_nan_is_zero():
    result = pf.reorder(np.full(99, np.nan, "f"), dropout=pf.Dropout(0.5, 0), save=True)
    assert np.array_equal(np.isnan(result.dst), result.mask)
    assert not result.dst[~result.mask].any()


@pytest.mark.parametrize(("dtype", "value"), [("bf16", 1 + 2**-10), ("s8", -2.25), ("f16", 3e-8)])
def test_rounding_is_right_on_average(dtype, value):
    rounded = pf.reorder(np.full(10**6, value, "f"), dtype=dtype, rounding=pf.Stochastic(5))
    low, high = np.unique(rounded.astype(float))
    assert abs(rounded.astype(float).mean() - value) < 0.002 * (high - low)


def test_layer_norm_saves_the_mask_beside_its_statistics():
    norm = pf.LayerNorm(pf.Desc((4, 9), "f32"), save=True, dropout=pf.Dropout(0.5, 3))
    result = pickle.loads(pickle.dumps(norm))(sample((4, 9)))
    assert set(vars(result)) == {"dst", "mean", "variance", "mask"}
    assert np.array_equal(result.mask, reference.dropout_mask((4, 9), reference.Dropout(0.5, 3)))


def test_save_gives_a_record_even_with_nothing_to_save():
    out = np.zeros(3, np.float32)
    assert vars(pf.reorder(np.ones(3, "f"), save=True)).keys() == {"dst"}
    assert pf.reorder(np.ones(3, "f"), save=True, out=out).dst is out


def test_a_bound_call_follows_its_seed():
    x, seed = np.ones(200, np.float32), np.zeros((), np.int64)
    drop = pf.Reorder(pf.Desc.of(x), dropout=pf.Dropout(0.5, pf.Desc((), "s64")))
    call = drop.bind(x, dropout_seed=seed)
    for seed[...] in (1, 2):
        assert np.array_equal(call(), pf.reorder(x, dropout=pf.Dropout(0.5, int(seed))))


@pytest.mark.parametrize("side", ["src", "weights"])
def test_sparse_products(side):
    tensors = {"src": sample((21, 40)), "weights": sample((40, 35), seed=1)}
    expected = reference.matmul(**tensors, dropout=reference.Dropout(0.5, 4))
    tensors[side] = scipy.sparse.csr_array(tensors[side])
    assert_matches(pf.matmul(**tensors, dropout=pf.Dropout(0.5, 4)), expected)


@pytest.mark.parametrize(
    ("keywords", "culprit"),
    [
        ({"dropout": 0.5}, r"pf\.Dropout"),
        ({"dropout": pf.Dropout(1.5, 0)}, "p is 1.5"),
        ({"dropout": pf.Dropout(-0.1, 0)}, "p is -0.1"),
        ({"dropout": pf.Dropout(float("nan"), 0)}, "p is nan"),
        ({"dropout": pf.Dropout(np.ones(3), 0)}, "dropout_p has shape"),
        ({"dropout": pf.Dropout(0.5, None)}, "seed is None"),
        ({"dropout": pf.Dropout(0.5, 0, 1.5)}, "offset is 1.5"),
        ({"rounding": "stochastic"}, r"pf\.Stochastic"),
        ({"rounding": pf.Stochastic(np.ones(()))}, "rounding_seed is f64"),
        ({"rounding": pf.Stochastic(2**70)}, "64 bits"),
    ],
)
def test_refusals(keywords, culprit):
    with pytest.raises(pf.InvalidArgument, match=culprit):
        pf.reorder(np.ones(3, np.float32), **keywords)
