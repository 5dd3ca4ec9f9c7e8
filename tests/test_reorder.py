"""Any type and layout to any other."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import primforge as pf
from primforge.bench import reference
from primforge.core.dtypes import DTYPES
from tests.support.compare import (
    Blocked,
    Call,
    Operand,
    Strided,
    assert_same,
    check,
    check_on_any_threads,
    sample,
)
from tests.support.strategies import (
    EVERY_TYPE,
    cases,
    configurations,
    large_shapes,
    reorders,
    thinned,
)


@cases(50, reorders(["f32", "f32", "f32", "s8", "bf16", "s64", "u4"], odds=0))
def test_layouts(call):
    check(call)


@cases(50, reorders(EVERY_TYPE, odds=0, fills=["bits"]))
def test_any_bits_between_any_types(call):
    check(call)


@cases(50, reorders(odds=2))
def test_scales_and_zero_points(call):
    check(call)


@cases(8, reorders(["f32", "s8", "bf16", "s4"], odds=6, shapes=large_shapes))
def test_threads_share_the_work(call):
    check_on_any_threads(call)


@cases(8, st.sampled_from(EVERY_TYPE), st.sampled_from(["f32", "s8", "bf16"]), configurations)
def test_transposes_around_the_tile_sizes(source, result, configuration):
    for shape in [(16, 16), (3, 65), (65, 3), (31, 33), (64, 17), (130, 70)]:
        out = Operand(shape, result, placement=Strided((1, 0)))
        check(Call("reorder", {"src": Operand(shape, source, "varied"), "out": out}, configuration))


@pytest.mark.parametrize("dtype", thinned(n for n, row in DTYPES.items() if row.bits <= 16))
def test_every_code_of_a_short_type_survives_f32(dtype):
    row = DTYPES[dtype]
    count = 2 if dtype == "boolean" else 2**row.bits
    codes = np.arange(count, dtype=f"u{row.numpy.itemsize}").view(row.numpy)
    wide = pf.reorder(codes, dtype="f32")
    assert_same(wide, reference.convert(codes, "f32"))
    numbers = ~np.isnan(wide)
    assert np.asarray(pf.reorder(wide, dtype=dtype))[numbers].tobytes() == codes[numbers].tobytes()


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8_e4m3"])
def test_f64_is_rounded_once(dtype):
    step = float(ml_dtypes.finfo(DTYPES[dtype].scalar).eps)
    tie = 1 + step / 2
    got = pf.reorder(np.array([tie - 1e-12, tie, tie + 1e-12]), dtype=dtype)
    assert got.astype(np.float64).tolist() == [1, 1, 1 + step]


def test_a_result_scale_divides(configuration):
    # Multiplying by the reciprocal would move values that lie next to a tie across it.
    scale = sample((500, 1), "f32", "positive")
    src = (np.arange(-100, 100, dtype=np.float32) + 0.5) * scale
    assert_array_equal(pf.reorder(src, dtype="s8", dst_scale=scale), np.rint(src / scale))


@pytest.mark.parametrize("first", [0, 1, 3])
def test_a_4_bit_subtensor_leaves_the_other_half_of_its_bytes(first):
    for width in (1, 2, 37, 64):
        placement = Blocked((0, 1), margins=((1, 1), (first, 2)))
        out = Operand((5, width), "u4", placement=placement)
        check(Call("reorder", {"src": Operand((5, width), "u8"), "out": out}))


def test_a_result_lies_in_the_order_of_its_source():
    src = sample((3, 4, 5)).transpose(2, 0, 1)
    assert pf.reorder(src).strides == src.strides
    assert pf.reorder(src[::-1, :, ::2]).transpose(1, 2, 0).flags.c_contiguous


def test_a_result_never_shares_memory_with_its_source():
    src = sample((4, 5))
    assert not np.shares_memory(pf.reorder(src), src)


def test_what_numpy_cannot_hold_comes_as_a_tensor():
    src = sample((2, 3, 4, 5))
    for keywords in ({"dtype": "s4"}, {"layout": "nChw8c"}, {"layout": "any"}):
        result = pf.reorder(src, **keywords)
        assert isinstance(result, pf.Tensor)
        assert_array_equal(result.numpy().astype(np.float32), src)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x.T),
        lambda x: (x, x[::-1, ::-1]),
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[:, 1:], x[:, :-1]),
        lambda x: (x, x.view(np.int32)),
        lambda x: (x.view(np.int8)[:, :70], x),
    ],
    ids=["transposed", "reversed", "later", "earlier", "retyped", "widened"],
)
def test_out_may_overlap_the_source(views):
    src, out = views(sample((70, 70), "f32", "varied"))
    wanted = reference.convert(src, out.dtype)
    assert_same(pf.reorder(src, out=out), wanted)
