"""matmul and inner_product with one sparse side, given as dense tensors of checked indices.

The sparse side's axis that is kept makes the *rows* here, be it src's first or weights' last. The
tensor under that side's own name holds its values, and these come with it:

    extent   (height, width, 0): no elements, only the shape of the matrix as the user sees it
    indices  (entries, words): each entry's place along the depth, row after row
    order    (entries or 0, words): where each entry's value lies, unless at its own place
    whole    (3, n, words): the first entry, the stop and the row, of each row summed at once
    parts    (3, n, words): the same for the pieces of all the other rows
    joins    (3, n, words): the first part, the stop and the row, of each of those rows

All are s32. With two words an index is an s64, so one primitive serves matrices of any size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from primforge.core import checks
from primforge.core.dtypes import F64, S32, S64, DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import (
    Access,
    Plan,
    SparseMaths,
    SparseProduct,
    Stage,
    Write,
    operand,
    reduced,
)
from primforge.maths.conversions import value_type
from primforge.ops.building import Builder, Context, View, copy_stage
from primforge.ops.inner_product import InnerProduct
from primforge.ops.matmul import Matmul, accumulator, finish_with_sign
from primforge.ops.operation import Operation, Outline, Outlines, row_major
from primforge.ops.sizes import agree

LONGEST_SEGMENT = 256
"""It decides where a sum is cut, so it is the same on every machine."""
INDEX_RANKS = {"indices": 2, "order": 2, "whole": 3, "parts": 3, "joins": 3}

_CACHE_LINE = 64
_ROWS, _DEPTH, _ENTRIES, _SEGMENTS = range(-4, 0)

_Finish: TypeAlias = Callable[[Builder, Expr], Write]


class Axes(NamedTuple):
    """Where the roles lie in the user's tensors. All other axes are columns."""

    sparse_rows: int
    dense_depth: int
    result_rows: int


def _view(rank: int, special: int, role: int) -> View:
    """For a tensor whose axes are the columns, and one more that has this role."""
    columns: list[int | None] = [axis for axis in range(rank) if axis != special]
    roles = [special if each == role else None for each in range(-4, 0)]
    return lambda layout: layout.permute([*(columns or [None]), *roles])


def _along(role: int) -> View:
    return lambda layout: layout.permute([0 if each == role else None for each in range(-4, 0)])


def _is_vectorisable(layout: Layout) -> bool:
    """Whether, in a stage's axes, neighbouring columns are neighbours in memory."""
    columns = [each for each in layout.dimensions[:_ROWS] if each.size > 1]
    return not layout.is_blocked and (not columns or any(each.stride == 1 for each in columns))


class _Planner:
    def __init__(self, label: str, context: Context, side: str, axes: Axes) -> None:
        self.label, self.side, self.other = label, side, "weights" if side == "src" else "src"
        self.stages: list[Stage] = []
        self.temporaries: dict[str, int] = {}
        # Scales are spread over the matrix, so that takes the values' place under their name.
        self.values, shape = context.tensors[side], context.shape("extent")[:2]
        matrix = self.values._replace(layout=Layout.strided(shape, (0, 0)))
        self.tensors = {**context.tensors, side: matrix}
        self.context = context._replace(tensors=self.tensors)
        rows, depth = axes.sparse_rows, 1 - axes.sparse_rows
        self.rows, self.depth, self.entries = shape[rows], shape[depth], context.shape(side)[0]
        self.views: dict[str, View] = {
            side: lambda layout: layout.permute((rows, depth, None, None)),
            self.other: _view(len(context.shape(self.other)), axes.dense_depth, _DEPTH),
            "dst": _view(len(context.shape("dst")), axes.result_rows, _ROWS),
        }
        self.columns = self.layout("dst").shape[:_ROWS]

    def layout(self, name: str) -> Layout:
        return self.views[name](self.tensors[name].layout)

    def count(self, table: str) -> int:
        return self.context.shape(table)[1]

    def builder(self, entries: int, segments: int) -> Builder:
        return Builder(self.context, (*self.columns, self.rows, self.depth, entries, segments))

    def lines(self, name: str, dtype: DType, count: int) -> Callable[[int], Access]:
        """A temporary of `count` lines of all the columns, to be seen along any role."""
        pitch, line = math.prod(self.columns), _CACHE_LINE * 8 // dtype.storage_bits
        if pitch > 4 * line:
            pitch = (-(-pitch // line) | 1) * line  # Odd, so that lines share no cache sets.
        self.temporaries[name] = dtype.bytes_for(count * pitch)
        columns = Layout.row_major(self.columns).dimensions

        def along(role: int) -> Access:
            roles = _along(role)(Layout((Dimension(count, pitch),))).dimensions
            return Access(name, dtype, Layout((*columns, *roles)))

        return along

    def dense_side(self) -> Access:
        """Each entry reads a line of it. Unless few do, it pays to make the lines contiguous."""
        dense = self.tensors[self.other]._replace(layout=self.layout(self.other))
        if _is_vectorisable(dense.layout) or 4 * self.entries < self.depth:
            return dense
        lines = self.lines(f"lines of {self.other}", dense.dtype, self.depth)(_DEPTH)
        self.stages.append(copy_stage(f"{self.label}, transpose {self.other}", dense, lines))
        return lines

    def scales_each_term(self, name: str) -> bool:
        """Otherwise its scale, if it has one, can wait until after the sum."""
        if (scale := self.tensors.get(f"{name}_scale")) is None:
            return False
        depth = self.views[name](scale.layout.spread(self.context.shape(name))).dimensions[_DEPTH]
        moves = any([depth.stride, *(stride for _, stride in depth.blocks)])
        return depth.size == 0 or (depth.size > 1 and moves)

    def sides(self, builder: Builder, dense: Access) -> list[Expr]:
        sides = []
        values = self.values._replace(layout=_along(_ENTRIES)(self.values.layout))
        for name, access in ((self.side, values), (self.other, dense)):
            stored, view = operand(builder.add(access), value_type(access.dtype)), self.views[name]
            scale = (
                builder.read(f"{name}_scale", view, name) if self.scales_each_term(name) else None
            )
            zero_point = builder.optional(f"{name}_zero_point", view, name)
            sides.append(builder.arithmetic.dequantize(stored, scale, zero_point))
        return sides

    def finish(self, builder: Builder, total: Expr) -> Write:
        scale = None
        for name in ("src", "weights"):
            if f"{name}_scale" in self.tensors and not self.scales_each_term(name):
                view = functools.partial(_without_depth, self.views[name])
                factor = builder.read(f"{name}_scale", view, name)
                scale = builder.arithmetic.scale_and_shift(factor, scale, None)
        bias = builder.optional("bias", self.views["dst"], "dst")
        value = builder.closing().scale_and_shift(total, scale, bias)
        return builder.finish(value, self.views["dst"])

    def index(self, builder: Builder, name: str, role: int, line: int = 0) -> Expr:
        buffer, _, layout = self.tensors[name]
        *lines, along, (words, *_) = layout.dimensions
        offset = layout.offset + sum(line * each.stride for each in lines)
        # A constant stride keeps lists of one element from needing a kernel of their own.
        stride = along.stride // words if along.size > 1 else 1
        dtype = S64 if words == 2 else S32
        access = Access(buffer, dtype, Layout((Dimension(along.size, stride),), offset // words))
        return operand(builder.add(access, _along(role)), dtype)

    def add(self, table: str, builder: Builder, sides: Sequence[Expr], write: Write) -> None:
        first, stop, row = (self.index(builder, table, _SEGMENTS, line) for line in range(3))
        depth, place, longest = constant(0, S32), None, builder.shape[_ENTRIES]
        if table != "joins":
            depth, longest = self.index(builder, "indices", _ENTRIES), LONGEST_SEGMENT
            if self.context.shape("order")[0]:
                place = self.index(builder, "order", _ENTRIES)
        maths = SparseMaths(sides[0], sides[1], (write,), first, stop, row, depth, place)
        label = f"{self.label}, {_LABELS[table]}"
        self.stages.append(
            SparseProduct(label, builder.shape, builder.accesses, builder.scalars, maths, longest)
        )

    def sums(self, dense: Access, dtype: DType, finish: _Finish) -> None:
        """The stages that hand every row's total to `finish`."""
        total, parts = reduced(0, dtype), self.count("parts")
        if self.count("whole"):
            builder = self.builder(self.entries, self.count("whole"))
            sides = [side.cast(dtype) for side in self.sides(builder, dense)]
            self.add("whole", builder, sides, finish(builder, total))
        if parts:
            partial = self.lines(f"parts in {dtype}", dtype, parts)
            builder = self.builder(self.entries, parts)
            sides = [side.cast(dtype) for side in self.sides(builder, dense)]
            self.add("parts", builder, sides, Write(builder.add(partial(_SEGMENTS)), total))
            builder = self.builder(parts, self.count("joins"))
            sides = [constant(1, dtype), operand(builder.add(partial(_ENTRIES)), dtype)]
            self.add("joins", builder, sides, finish(builder, total))

    def totals(self, dense: Access, dtype: DType, reader: Builder) -> Expr:
        """The stages that leave every row's total in a temporary."""
        totals = self.lines(f"totals in {dtype}", dtype, self.rows)(_ROWS)
        self.sums(dense, dtype, lambda builder, total: Write(builder.add(totals), total))
        return operand(reader.add(totals), dtype)

    def plan(self) -> Plan:
        dense, result = self.dense_side(), self.layout("dst")
        # Entries may repeat, so the depth does not bound the length of a sum.
        terms = min(self.entries, LONGEST_SEGMENT * max(1, self.count("parts")))
        left, right = self.sides(self.builder(self.entries, 1), dense)
        is_scaled = any(f"{name}_scale" in self.tensors for name in ("src", "weights"))
        dtype, needs_sign = accumulator(
            left, right, max(terms, 1), self.context.arithmetic, is_scaled=is_scaled
        )
        whole_bytes = self.tensors["dst"].dtype.storage_bits >= 8
        if _is_vectorisable(result) and whole_bytes and not needs_sign:
            self.sums(dense, dtype, self.finish)
        else:
            builder = Builder(self.context, result.shape)
            total, finish = (
                self.totals(dense, dtype, builder),
                functools.partial(self.finish, builder),
            )
            if needs_sign:
                write = finish_with_sign(finish, total, self.totals(dense, F64, builder))
            else:
                write = finish(total)
            self.stages.append(builder.map(f"{self.label}, finish", write))
        return Plan(tuple(self.stages), self.temporaries)


_LABELS = {"whole": "short rows", "parts": "long rows in parts", "joins": "join the parts"}


def _without_depth(view: View, layout: Layout) -> Layout:
    dimensions, offset = view(layout)
    flat = (*dimensions[:_DEPTH], Dimension(1, 0), *dimensions[_ENTRIES:])
    return Layout(flat, offset + dimensions[_DEPTH].offset_of(0))


class SparseOperation(Operation):
    """Its one parameter names the sparse side."""

    inputs = ("src", "weights", "bias")
    main = ("src", "weights")
    internal = (*INDEX_RANKS, "extent")
    dense: ClassVar[Operation]

    def parameters(self, *given: Any) -> tuple[str]:
        return (checks.choice(given[0], "the sparse side", self.main),)

    def axes(self, side: str, rank: int) -> Axes:
        """`rank` is the dense side's."""
        raise NotImplementedError

    def outline(self, parameters: tuple[str], tensors: Outlines) -> dict[str, Outline]:
        """By the dense operation's rules, and in its words."""
        (side,), shape = parameters, tensors["extent"].shape[:2]
        if f"{side}_zero_point" in tensors:
            raise InvalidArgument(
                f"{side}_zero_point is given and {side} is sparse: it would leave open whether an "
                "absent entry is 0 or the zero point. Subtract it from the stored values first."
            )
        matrix = Outline(shape, tensors[side].dtype, row_major(2))
        results = self.dense.outline((), {**tensors, side: matrix})
        # Sizes that are left to run time learn what is typical, for `explain`.
        agree(tensors["indices"].shape[0], tensors[side].shape[0])
        agree(tensors["whole"].shape[1], shape[self.axes(side, 2).sparse_rows])
        for name in INDEX_RANKS:
            agree(tensors[name].shape[-1], 1)
        for name in ("order", "parts", "joins"):
            agree(tensors[name].shape[-2], 0)
        return results

    def plan(self, parameters: tuple[str], context: Context) -> Plan:
        (side,) = parameters
        rank = len(context.shape("weights" if side == "src" else "src"))
        return _Planner(self.name, context, side, self.axes(side, rank)).plan()


class SparseMatmul(SparseOperation):
    name = "matmul"
    dense = Matmul()

    def axes(self, side: str, rank: int) -> Axes:
        depth = max(rank - 2, 0) if side == "src" else rank - 1
        return Axes(0 if side == "src" else 1, depth, depth)


class SparseInnerProduct(SparseOperation):
    name = "inner_product"
    dense = InnerProduct()

    def axes(self, side: str, rank: int) -> Axes:
        return Axes(0, 1, 0 if side == "src" else 1)
