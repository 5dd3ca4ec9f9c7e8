"""`Desc`, checked by comparing where it puts each element."""

import itertools
import math
import pickle
import pickletools
import random

import ml_dtypes
import numpy as np
import pytest

from primforge import Desc, InvalidArgument, Unsupported
from primforge.core.description import (
    arrangement_of,
    describe,
    describe_arranged,
    is_any,
    layout_of,
    simplified,
)
from primforge.core.dtypes import F32
from primforge.core.layout import Arrangement, Layout
from primforge.core.tags import format_tag


def places(layout):
    total = np.array(layout.offset)
    for each in layout.dimensions:
        total = np.add.outer(total, np.int64([each.offset_of(i) for i in range(each.size)]))
    return total


def random_box(rng, shape):
    sizes = [rng.choice([size, rng.randint(1, size)]) for size in shape]
    return sizes, [rng.randint(0, size - part) for size, part in zip(shape, sizes, strict=True)]


def random_desc(rng):
    rank = rng.randint(1, 3)
    shape = [rng.choice([1, 2, 3, 4, 6, 8, 12, 16]) for _ in range(rank)]
    if rng.random() < 0.2:
        return Desc(shape, "f32", strides=[rng.choice([-4, -1, 0, 1, 2, 4, 8]) for _ in shape])
    blocks = [(rng.randrange(rank), rng.choice([1, 2, 3, 4, 8])) for _ in range(rng.randint(0, 3))]
    arrangement = Arrangement(tuple(rng.sample(range(rank), rank)), tuple(blocks))
    desc = Desc(shape, "f32", format_tag(arrangement))
    return desc.subtensor(*random_box(rng, shape)) if rng.random() < 0.4 else desc


def random_factors(rng, count):
    sizes = []
    for _ in range(rng.randint(0, 3)):
        sizes.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= sizes[-1]
    return rng.sample([*sizes, count], len(sizes) + 1)


@pytest.mark.parametrize(
    ("desc", "strides", "nbytes"),
    [
        (Desc((), "s64"), (), 8),
        (Desc(5, "u4"), (1,), 3),
        (Desc((2, 3, 4, 5), np.float16, "nhwc"), (60, 1, 15, 3), 240),
        (Desc((2, 3, 2, 2), "f32", "nChw8c"), (32, 32, 16, 8), 256),
        (Desc((2, 3), "s8", strides=(-10, 0)), (-10, 0), 11),
        (Desc((2, 0, 3), "f32"), (3, 3, 1), 0),
        (Desc((2, None, 3), "f32"), (None, 3, 1), None),
        (Desc((None, None, 3), "f32", "aBc4b"), (None, 12, 4), None),
        (Desc((None, 3), "f32", strides=(-8, 2)), (-8, 2), None),
        (Desc((2, 3), "f32", "any"), (None, None), None),
    ],
)
def test_members(desc, strides, nbytes):
    assert (desc.strides, desc.nbytes, type(desc.dtype)) == (strides, nbytes, str)
    assert eval(repr(desc)) == desc == pickle.loads(pickle.dumps(desc))


def test_only_the_documented_members_are_public_and_none_can_be_set():
    desc = Desc((2,), "f32")
    names = {name for name in dir(desc) if not name.startswith("_")}
    members = {"shape", "dtype", "strides", "nbytes", "subtensor", "reshape", "permute"}
    assert names == members | {"of", "csr", "coo", "grouped", "packed"}
    with pytest.raises(AttributeError):
        desc.shape = (3,)


def test_equality_is_by_meaning():
    groups = [
        [((2, 32), None, None), ((2, 32), "nc", None), ((2, 32), "aB16b", None)],
        [((2, 32), "ba", None), ((2, 32), None, (1, 2))],
        [((2, 32), "any", None)],
        [((2, 30), "aB16b", None)],
        [((2, 30), None, (32, 1))],
        [((1, 3), "ba", None), ((1, 3), None, (-99, 1))],
        [((0, 3), "ba", None), ((0, 3), None, None)],
        [((None, 4), None, None), ((None, 4), None, (4, 1))],
        [((None, None), "ab", None)],
        [((None, None), "ba", None)],
    ]
    sets = [{Desc(shape, "f32", tag, strides=s) for shape, tag, s in group} for group in groups]
    assert all(len(each) == 1 for each in sets) and len(set.union(*sets)) == len(groups)
    assert Desc(2, "f32") != Desc(2, "s32") and Desc(2, "f32") != (2,)


def test_simplifying_moves_nothing():
    rng = random.Random(0)
    for _ in range(1500):
        layout = layout_of(random_desc(rng))
        simple = simplified(layout)
        assert np.array_equal(places(simple), places(layout)), layout
        assert simple.span() == layout.span() and simplified(simple) == simple


def test_subtensor_permute_and_pickle_keep_every_element_in_place():
    rng = random.Random(1)
    for _ in range(700):
        desc = random_desc(rng)
        where = places(layout_of(desc))
        assert where.min() >= 0 and 4 * where.max() < desc.nbytes
        sizes, firsts = random_box(rng, desc.shape)
        box = tuple(slice(first, first + size) for size, first in zip(sizes, firsts, strict=True))
        part = desc.subtensor(sizes, firsts)
        assert np.array_equal(places(layout_of(part)), where[box]) and part.nbytes <= desc.nbytes
        axes = rng.sample(range(where.ndim), where.ndim)
        assert np.array_equal(places(layout_of(desc.permute(axes))), where.transpose(axes))
        assert layout_of(pickle.loads(pickle.dumps(part))) == layout_of(part) and repr(part)


def test_reshape_keeps_every_element_in_place_or_says_to_reorder():
    rng = random.Random(2)
    for _ in range(3000):
        desc = random_desc(rng)
        shape = random_factors(rng, math.prod(desc.shape))
        try:
            got = desc.reshape(shape)
        except InvalidArgument as error:
            assert "Reorder" in str(error)
        else:
            assert np.array_equal(places(layout_of(got)), places(layout_of(desc)).reshape(shape))
            assert got.nbytes <= desc.nbytes
        assert desc.reshape(desc.shape) == desc


def test_strides_reshape_exactly_when_numpy_can():
    rng, whole = random.Random(3), np.empty((4, 6, 1, 4), np.int8)
    for axes, step in itertools.product(itertools.permutations(range(4)), [1, -1, 2]):
        view = whole[:, ::step].transpose(axes)
        for shape in [random_factors(rng, view.size) for _ in range(15)]:
            try:
                want = Desc.of(np.reshape(view, shape, copy=False))
            except ValueError:
                with pytest.raises(InvalidArgument):
                    Desc.of(view).reshape(shape)
            else:
                assert Desc.of(view).reshape(shape) == want


def test_reshape_of_blocked_layouts():
    for channels in (1, 20):
        image = Desc((2, channels, 3, 5), "f32", "nChw16c")
        assert image.reshape((2, channels, -1)) == Desc((2, channels, 15), "f32", "nCw16c")
    weights = Desc((32, 16, 3, 3), "f32", "OIhw8i8o")
    assert weights.reshape((2, 16, 16, 3, 3)) == Desc((2, 16, 16, 3, 3), "f32", "gOIhw8i8o")
    assert Desc((0, 4), "f32").reshape((2, -1)).shape == (2, 0)


def test_run_time_sizes_and_any():
    for keywords in ({}, {"layout": "Ba4b"}, {"strides": (-9, 1)}):
        loose, fixed = Desc((None, 5), "f32", **keywords), Desc((3, 5), "f32", **keywords)
        assert layout_of(loose, (3, 5)) == layout_of(fixed)
        assert layout_of(loose.permute((-1, 0)), (5, 3)) == layout_of(fixed.permute((1, 0)))
        assert describe_arranged(F32, (None, 5), arrangement_of(loose)).shape == (None, 5)
    chosen = Desc((2, 3), "f32", "any")
    assert is_any(chosen.permute((1, 0))) and layout_of(chosen) == Layout.row_major((2, 3))


def test_of_an_array():
    x = np.zeros((4, 6), np.float32)
    assert Desc.of(x.T) == Desc((6, 4), "f32", "ba")
    assert Desc.of(x[::-1, 1::2]) == Desc((4, 3), "f32", strides=(-6, 2))
    assert Desc.of(x.astype(ml_dtypes.int4)) == Desc.of(Desc((4, 6), "s4"))
    assert layout_of(describe(F32, Layout.strided((4,), (-2,)))).span() == (0, 7)


def test_a_pickle_holds_plain_data_and_opens_for_good():
    desc = Desc((4, 20), "bf16", "aB8b").subtensor((2, 9), (1, 3))
    opcodes = pickletools.genops(pickle.dumps(desc, 2))
    assert [name for code, name, _ in opcodes if code.name == "GLOBAL"] == ["primforge Desc"]
    first_release = (
        b"\x80\x02cprimforge\nDesc\n)\x81(K\x01X\x03\x00\x00\x00f32K\x02K\x03\x86"
        b"X\x08\x00\x00\x00arrangedK\x01K\x00\x86)tb."
    )
    assert pickle.loads(first_release) == Desc((2, 3), "f32", "ba")
    with pytest.raises(Unsupported, match="later"):
        pickle.loads(first_release.replace(b"(K\x01", b"(K\x63"))


MATRIX = Desc((4, 6), "f32")


@pytest.mark.parametrize(
    ("call", "lesson"),
    [
        (lambda: Desc(None, "f32"), "shape"),
        (lambda: Desc("23", "f32"), "shape"),
        (lambda: Desc((2.0, 3), "f32"), "shape"),
        (lambda: Desc((True,), "f32"), "shape"),
        (lambda: Desc(itertools.count(), "f32"), "shape"),
        (lambda: Desc(range(10**30), "f32"), "shape"),
        (lambda: Desc(np.ones((2, 2), int), "f32"), "shape"),
        (lambda: Desc((-1, 3), "f32"), "Write None"),
        (lambda: Desc((1,) * 33, "f32"), "at most 32"),
        (lambda: Desc((10**5000,), "f32"), r"2\*\*63"),
        (lambda: Desc((2**31, 2**30), "f32"), r"2\*\*63"),
        (lambda: Desc((0, 2**40, 2**40), "u8"), r"2\*\*63"),
        (lambda: Desc((2**40, 2**40), "u8", strides=(0, 0)), r"2\*\*63"),
        (lambda: Desc((4,), "u8", strides=(-(2**62),)), r"2\*\*63"),
        (lambda: Desc((2,), "float"), "dtype"),
        (lambda: Desc((2,), None), "dtype"),
        (lambda: Desc((2,), "f32", np.ones(3)), "layout"),
        (lambda: Desc((2,), "f32", "a", strides=(1,)), "only one"),
        (lambda: Desc((2, 3), "f32", strides=(1,)), "each of the 2 axes"),
        (lambda: Desc((2, 3), "f32", strides=(None, 1)), "strides"),
        (lambda: Desc.of(None), "array"),
        (lambda: MATRIX.subtensor((2, 3), (3, 0)), "axis 0"),
        (lambda: MATRIX.subtensor((2, 3), (0, -1)), "axis 1"),
        (lambda: MATRIX.subtensor((2, 3), None), "offsets"),
        (lambda: Desc((None,), "f32").subtensor((1,), (0,)), "fixed sizes"),
        (lambda: Desc((4,), "f32", "any").reshape((2, 2)), "prim.desc"),
        (lambda: MATRIX.reshape((5, -1)), "24 elements"),
        (lambda: MATRIX.reshape((-1, -1)), "24 elements"),
        (lambda: MATRIX.reshape((-4, -6)), "24 elements"),
        (lambda: MATRIX.reshape((0, -1)), "24 elements"),
        (lambda: MATRIX.permute((0, 0)), "once"),
        (lambda: MATRIX.permute((0, 2)), "once"),
    ],
)
def test_refusals(call, lesson):
    with pytest.raises(InvalidArgument, match=lesson):
        call()
