"""Scales that a call computes: `pf.quantize`, and `pf.Dynamic` in every primitive."""

import pickle
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import primforge as pf
from primforge.bench import reference
from tests.support.catalogue import PRIMITIVES, cases_of_each_primitive
from tests.support.compare import (
    Blocked,
    Call,
    Operand,
    Strided,
    check,
    check_on_any_threads,
    expected_of,
    sample,
)
from tests.support.junk import junk

TYPES = ["s8", "u8", "s4", "u4", "f8_e4m3", "f8_e5m2", "f4_e2m1", "s16", "f16", "s32"]
SCALE_TYPES = ["f32", "f32", "f16", "bf16", "f8_e4m3", "e8m0"]


def draw_dynamic(draw, shape, dtype):
    choices = [[-1, 1, *(n for n in range(2, size + 1) if size % n == 0)] for size in shape]
    group = tuple(draw(st.sampled_from(each)) for each in choices)
    group = draw(st.sampled_from([group, group, group[1:], (-1,)[: len(shape)], None]))
    symmetric = dtype[0] in "fb" or draw(st.booleans())
    return reference.Dynamic(group, symmetric, draw(st.sampled_from(SCALE_TYPES)))


@cases_of_each_primitive(8)
def test_against_the_reference(name, data):
    call = data.draw(PRIMITIVES[name](styles=("function", "class", "bound", "pickled")))
    arguments, dtype = dict(call.arguments), data.draw(st.sampled_from(TYPES))
    arguments.pop("dst_zero_point", None)
    arguments["dtype"] = dtype
    if "out" in arguments:
        arguments["out"] = replace(arguments["out"], dtype=dtype)
    arguments["post_ops"] = [
        replace(step, dtype=None) if isinstance(step, reference.Sum) else step
        for step in arguments.get("post_ops", [])
    ]
    arguments["dst_scale"] = draw_dynamic(data.draw, expected_of(call).estimate.shape, dtype)
    check(replace(call, arguments=arguments))


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [
        ("s8", reference.Dynamic()),
        ("u8", reference.Dynamic(-1, symmetric=False)),
        ("s8", reference.Dynamic((-1, 1))),
        ("u4", reference.Dynamic((32, 1), symmetric=False, scale_dtype="f16")),
        ("f8_e5m2", reference.Dynamic(32, scale_dtype="e8m0")),
        ("f4_e2m1", reference.Dynamic(16, scale_dtype="f8_e4m3")),
        ("f8_e4m3", reference.Dynamic((64, 32))),
    ],
    ids=str,
)
@pytest.mark.parametrize("fill", ["normal", "bits", "special"])
def test_the_usual_formats(fill, dtype, dynamic):
    arguments = {"src": Operand((1088, 96), fill=fill), "dtype": dtype, "dst_scale": dynamic}
    check_on_any_threads(Call("reorder", arguments))


@pytest.mark.parametrize("blocked", ["src", "out"])
def test_groups_across_blocks(blocked):
    places = {"src": Strided(), "out": Strided(), blocked: Blocked((1, 0), ((1, 16), (0, 8)))}
    arguments = {
        "src": Operand((60, 35), fill="normal", placement=places["src"]),
        "out": Operand((60, 35), "s4", placement=places["out"]),
        "dst_scale": reference.Dynamic((12, 5)),
        "rounding": reference.Stochastic(5),
    }
    check(Call("reorder", arguments))


def test_known_values():
    x = np.float32([[1.0, -2.54, 0.5, 0.0], [0.0, 0.0, 0.0, 0.0]])
    rows = pf.quantize(x, "s8", -1)
    assert rows.dst.tolist() == [[50, -127, 25, 0], [0, 0, 0, 0]]
    assert_array_equal(rows.scale, [[np.float32(2.54) / 127], [1]])
    assert rows.zero_point is None
    shifted = pf.quantize(np.float32([-1, 0, 2, 14]), "u4", symmetric=False)
    assert np.asarray(shifted.dst).astype(int).tolist() == [0, 1, 3, 15]
    assert (shifted.scale.tolist(), shifted.zero_point.tolist()) == ([1], [1])
    assert pf.quantize(x, "u8").zero_point.tolist() == [[128]]


def test_mx_takes_the_power_below_and_saturates():
    block = pf.quantize(np.float32([1000, -3, 0.25, 0]), "f8_e5m2", scale_dtype="e8m0")
    assert block.scale.dtype == ml_dtypes.float8_e8m0fnu
    assert block.scale.astype("f").tolist() == [2.0 ** (9 - 15)]
    assert block.dst.astype("f").tolist() == [57344, -192, 16, 0]


def test_a_nan_stays_in_its_group():
    x = np.float32([1, np.nan, 3, 127])
    for symmetric in (True, False):
        got = pf.quantize(x, "s8", 2, symmetric=symmetric)
        back = pf.reorder(got.dst, src_scale=got.scale, src_zero_point=got.zero_point)
        assert np.isnan(back).tolist() == [True, True, False, False]


def test_an_infinity_takes_the_largest_scale():
    got = pf.quantize(np.float32([np.inf, 1, -2, 127]), "s8", 2)
    assert got.dst.tolist() == [127, 0, -2, 127]
    assert got.scale.tolist() == [np.finfo(np.float32).max, 1]


@pytest.mark.parametrize("dtype", ["s8", "u4", "f4_e2m1"])
def test_the_record_feeds_a_product(dtype):
    x, w = sample((3, 64), fill="normal"), sample((64, 40), fill="normal", seed=1)
    q = pf.quantize(w, dtype, (16, 1))
    layer = pf.Matmul(pf.Desc.of(x), q.dst, weights_scale=q.scale, weights_zero_point=q.zero_point)
    restored = pf.reorder(q.dst, dtype="f32", src_scale=q.scale, src_zero_point=q.zero_point)
    assert abs(np.asarray(restored) - w).max() <= q.scale.max()
    with pytest.raises(pf.InvalidArgument, match=r"weights is a pf\.Record.* its \.dst"):
        pf.matmul(x, q)
    assert np.allclose(layer(x), x @ np.asarray(restored), atol=1e-4)


def test_a_class_with_run_time_rows_and_a_pickle():
    quantizer = pickle.loads(pickle.dumps(pf.Quantize(pf.Desc((None, None), "f32"), "s8", (1, 24))))
    assert "(128, 96)" in quantizer.explain()
    x = sample((5, 48), fill="normal")
    assert_array_equal(quantizer(x).dst, pf.quantize(x, "s8", 24).dst)
    with pytest.raises(pf.InvalidArgument, match="24 does not divide 50"):
        quantizer(sample((5, 50)))


def test_every_result_has_an_out():
    x = sample((4, 8), fill="normal")
    outs = {"dst": np.empty((4, 8), "u1"), "scale": np.empty((4, 1), "f2")}
    outs["zero_point"] = np.empty((4, 1), "i4")
    got = pf.reorder(x, dst_scale=pf.Dynamic(-1, symmetric=False), out=outs)
    wanted = pf.quantize(x, "u8", -1, symmetric=False, scale_dtype="f16")
    for name, out in outs.items():
        assert getattr(got, name) is out
        assert_array_equal(out, getattr(wanted, name))


def test_a_sparse_product():
    dense, w = np.triu(sample((6, 8))), sample((8, 4), seed=1)
    got = pf.matmul(scipy.sparse.csr_array(dense), w, dtype="s8", dst_scale=pf.Dynamic(-1))
    wanted = pf.quantize(dense @ w, "s8", -1)
    assert_array_equal(got.dst, wanted.dst)
    assert_array_equal(got.scale, wanted.scale)


def test_an_rms_norm_keeps_its_sum_apart_from_the_extremes():
    scaling = {"dtype": "u8", "dst_scale": reference.Dynamic(-1, symmetric=False)}
    check(Call("layer_norm", {"src": Operand((2, 33), fill="normal"), "rms": True, **scaling}))


def test_a_norm_and_its_scales_are_one_kernel():
    rows = pf.Desc((64, 256), "f32")
    plan = pf.LayerNorm(rows, dtype="s8", dst_scale=pf.Dynamic(-1), save=True).explain()
    assert plan.count("  runs ") == 1


@pytest.mark.parametrize("parameter", ["dtype", "group", "symmetric", "scale_dtype", "dst_scale"])
def test_junk_is_refused_or_has_a_meaning(parameter):
    x, dice, refused = sample((4, 8)), random.Random(parameter), 0
    for _ in range(300):
        value = junk(dice)
        value = [value] if parameter == "group" and dice.random() < 0.3 else value
        try:
            got = pf.quantize(x, **{"dtype": "s8", parameter: value})
        except pf.InvalidArgument:
            refused += 1
        else:
            assert pf.Desc.of(got.dst).shape == x.shape
    assert refused > 200


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("s8", 5), {}, "quantize: group is .* 5 does not divide 8"),
        (("s8", (1, 1, 1)), {}, "cannot have more"),
        (("s8", 0), {}, "at least 1"),
        (("s8", 2.5), {}, "group is 2.5"),
        (("s8", (None, 1)), {}, r"group is \(None, 1\).*-1 for the whole axis"),
        (("s8",), {"out": {"zero_point": np.zeros((1, 1), "i1")}}, "s8 result has none"),
        ((None,), {}, "dtype is None"),
        (("bf16",), {}, "less range than f32"),
        (("boolean",), {}, "dtype is boolean"),
        (("f8_e4m3",), {"symmetric": False}, "takes no zero point"),
        (("s8",), {"symmetric": "no"}, "symmetric is"),
        (("s8",), {"scale_dtype": "s32"}, "scale_dtype is s32"),
        (({"dst": "s8", "scale": "f4_e2m1"},), {}, "scale_dtype is f4_e2m1"),
        (({"dst": "u8", "zero_point": "s8"},), {}, "zero point's dtype is s8"),
        (("s8",), {"dst_scale": 2.0}, "use reorder"),
        (("s8",), {"dst_zero_point": 2}, "symmetric=False"),
        (("s8",), {"src_scale": pf.Dynamic()}, "only dst_scale"),
    ],
)
@pytest.mark.parametrize("make", [pf.quantize, pf.Quantize])
def test_refusals(make, arguments, keywords, message):
    with pytest.raises(pf.InvalidArgument, match=message):
        make(np.ones((4, 8), np.float32), *arguments, **keywords)
