"""Calls of matmul with grouped or packed sides, for `check` to run like any other."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.bench import reference
from primforge.bench.reference.groups import grouped_matmul
from tests.support.compare import Call, Operand
from tests.support.guarded import guarded_bytes
from tests.support.strategies import (
    SIZES,
    USUAL_TYPES,
    _product,
    broadcast_to,
    composite,
    one_in,
    operand,
    pick,
)

STYLES = ("function", "class", "bound", "pickled")


def beside_a_guard(values, at_end=True):
    array = guarded_bytes(values.nbytes, at_end).view(values.dtype)
    array[...] = values
    return array


class Grouped(NamedTuple):
    sizes: tuple
    axis: int = 0
    sides: tuple = ("src",)
    index: str = "int32"

    def encoded(self, name, given):
        if name not in self.sides:
            return given
        ends = beside_a_guard(np.cumsum(self.sizes, dtype=self.index), at_end=self.sizes[0] != 1)
        dense, axis = pf.Desc.of(given), self.axis if name == "src" else 0
        desc = pf.Desc.grouped(dense.shape, dense.dtype, len(ends), axis)
        if isinstance(given, pf.Tensor) and sum(self.sizes) % 2:
            ends = pf.asarray(ends, given.engine)
        return pf.Tensor(desc, (given, ends))

    def expected(self, **arguments):
        return grouped_matmul(**arguments, ends=list(accumulate(self.sizes)), axis=self.axis)


class Packed(NamedTuple):
    at_end: bool = True

    def encoded(self, name, given):
        if name != "weights":
            return given
        dense = pf.Desc.of(given)
        packed = pf.reorder(given, layout=pf.Desc.packed(dense.shape, dense.dtype))
        if packed.engine != pf.Engine("cpu"):
            return packed
        stored = packed.buffers[0].numpy().view(np.uint8)
        return pf.Tensor(packed.desc, beside_a_guard(stored, self.at_end))

    def expected(self, **arguments):
        return reference.matmul(**arguments)


def _encoded(draw, call, form, sides):
    roles = {
        name: replace(call.arguments[name], role=pick(draw, ["fixed", "fixed", "constant"]))
        for name in sides
    }
    return replace(call, arguments=call.arguments | roles, form=form)


@composite
def grouped_matmuls(draw, axis, dtypes=USUAL_TYPES, odds=4):
    lengths = [1, 0, 0, 2, 3, 4, 5, 7, 12, 13, 16, 17, 40]
    count = pick(draw, [3, 1, 2, 5, 9], is_size=True)
    sizes = tuple(pick(draw, lengths, is_size=True) for _ in range(count))
    total = sum(sizes) + pick(draw, [0, 0, 0, 1, 6], is_size=True)
    other, columns = (pick(draw, [*SIZES, 0], is_size=True) for _ in range(2))
    shapes = (total, other), (count, other, columns), (total, columns)
    if axis:
        shapes = (other, total), (total, columns), (count, other, columns)
    call = _product(draw, "matmul", shapes, dtypes, odds, ["small"], {"styles": STYLES})
    arguments, by_group = dict(call.arguments), {}
    if "bias" in arguments and not axis:
        shape = pick(draw, [(count, columns), (columns,), (count, 1, columns), (count, 1)])
        by_group["bias"] = replace(operand(draw, shape, dtypes, dense=8), role="fixed")
    if one_in(draw, 4):
        by_group["src_scale"] = Operand((count, 1, 1), fill="powers")
    if one_in(draw, 4) and not axis:
        factor = Operand((count, 1, pick(draw, [1, columns])))
        by_group["post_ops"] = [*arguments.get("post_ops", []), reference.Binary("mul", factor)]
    sides = pick(draw, [("src", "weights"), ("src",), ("weights",)]) if axis else ("src",)
    form = Grouped(sizes, axis, sides, pick(draw, ["int32", "int64"]))
    return _encoded(draw, replace(call, arguments=arguments | by_group), form, sides)


@composite
def packed_matmuls(draw, dtypes=("u8", "s8") * 12 + tuple(USUAL_TYPES), odds=4):
    rows, depth, columns = (pick(draw, [*SIZES, 0], is_size=True) for _ in range(3))
    batch = pick(draw, [(), (), (3,), (2, 3)])
    left = (depth,) if one_in(draw, 12) else (*broadcast_to(draw, batch), rows, depth)
    right = (*broadcast_to(draw, batch), depth, columns)
    result = (*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], columns)
    call = _product(
        draw, "matmul", (left, right, result), dtypes, odds, ["small"], {"styles": STYLES}
    )
    weights = operand(draw, right, ["s8", "s8", "s8", "u8", "f8_e4m3"], ["small", "sparse"])
    call = replace(call, arguments=call.arguments | {"weights": weights})
    return _encoded(draw, call, Packed(one_in(draw, 2)), ["weights"])


def grouped_call(sizes, depth, columns, src="f32", weights=None, spare=0, **more):
    """Groups of rows, with constant weights unless `weights` says otherwise."""
    weights = {"role": "constant"} | (weights or {})
    arguments = {
        "src": Operand((sum(sizes) + spare, depth), src),
        "weights": Operand((len(sizes), depth, columns), **weights),
        "bias": Operand((len(sizes), columns), "s32"),
    }
    return Call("matmul", arguments | more, style="class", form=Grouped(tuple(sizes)))


def packed_call(rows, depth, columns, src="u8", at_end=True, **more):
    arguments = {
        "src": Operand((rows, depth), src, "bits" if src in ("u8", "s8") else "small"),
        "weights": Operand((depth, columns), "s8", "sparse"),
    }
    return Call("matmul", arguments | more, form=Packed(at_end))
