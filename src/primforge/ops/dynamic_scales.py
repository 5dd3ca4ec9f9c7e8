"""Scales that a call finds for its own result, around any operation.

The operation is planned as if it wrote floats to a temporary. Where its last stage can find the
scales as it goes, that stage is rewritten, and the temporary never exists.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from primforge.core import checks
from primforge.core.dtypes import BOOLEAN, F32, DType, parse_dtype
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import plain_list, shown
from primforge.core.layout import MAX_RANK, Arrangement, Dimension, Layout
from primforge.ir.expr import Expr, walk
from primforge.ir.stage import Access, Fold, FoldMaths, Plan, Write, operand
from primforge.maths.conversions import value_type
from primforge.maths.scaling import fit, within
from primforge.ops.building import SUMMED, Builder, Context
from primforge.ops.operation import Outline, row_major
from primforge.ops.sizes import Shape, Size, Unknown

_VALUES = "values to quantize"
_ENOUGH_GROUPS = 32
_LONG_GROUP = 1 << 15
_LONG_COLUMN = 1024
_CHEAP_TO_REPEAT = 8


class Scaling(NamedTuple):
    """Plain values: it is a part of a cache key, and of a pickle."""

    group: tuple[int, ...] | None
    symmetric: bool
    scale_dtype: str


def _wrong_group(group: object) -> InvalidArgument:
    return InvalidArgument(
        f"group is {shown(group)}: it is a tuple with a size for each of the last axes, which is "
        "an integer of at least 1, or -1 for the whole axis. For a scale a row, pass -1."
    )


def scaling_of(group: object, symmetric: object, scale_dtype: object) -> Scaling:
    sizes = None
    if group is not None:
        listed = plain_list(group)
        try:
            sizes = tuple(
                [checks.integer(each, "group") for each in listed or [group][: listed is None]]
            )
        except InvalidArgument:
            raise _wrong_group(group) from None
        if any(size < 1 and size != -1 for size in sizes) or len(sizes) > MAX_RANK:
            raise _wrong_group(group)
    dtype = _scale_type(parse_dtype(scale_dtype, "scale_dtype"))
    return Scaling(sizes, checks.flag(symmetric, "symmetric"), dtype.name)


def _scale_type(dtype: DType) -> DType:
    if not dtype.is_float or dtype.bits < 8:
        raise InvalidArgument(
            f"scale_dtype is {dtype.name}: a computed scale is a float of 8 bits or more, such as "
            "f32, f16, f8_e4m3 or e8m0."
        )
    return dtype


def _block(scaling: Scaling, shape: Shape) -> tuple[int, ...]:
    group = (-1,) * len(shape) if scaling.group is None else scaling.group
    if len(group) > len(shape):
        raise InvalidArgument(
            f"group is {group} and the result is {shape}: group has a size for each of the last "
            "axes, so it cannot have more. Leave some out."
        )
    return (1,) * (len(shape) - len(group)) + group


def scale_outlines(
    scaling: Scaling, shape: Shape, types: Mapping[str, DType]
) -> dict[str, Outline]:
    """`types` are those that the call gives for its results."""
    dtype = types.get("dst")
    if dtype is None or dtype is BOOLEAN or dtype.exponent_bits >= F32.exponent_bits:
        raise InvalidArgument(
            f"dtype is {dtype}: a computed scale makes the result fill a type, which must be "
            "named, and have less range than f32. Pass one such as 's8', 'u4' or 'f8_e4m3'."
        )
    if not scaling.symmetric and dtype.is_float:
        raise InvalidArgument(
            f"symmetric is False and dtype is {dtype.name}: a float is most precise around 0, so "
            "it takes no zero point. Leave symmetric out, or use an integer type."
        )

    def groups(size: Size, extent: int) -> Size:
        if extent in (-1, 1):
            return 1 if extent == -1 else size
        if isinstance(size, Unknown):
            size.suggest(4 * extent)
            return Unknown()
        if size % extent:
            raise InvalidArgument(
                f"group is {scaling.group} and the result is {shape}: counted from the last axis, "
                f"each size of group must divide the result's, and {extent} does not divide "
                f"{size}. Choose another, or -1 for the whole axis."
            )
        return size // extent

    counts, order = tuple(map(groups, shape, _block(scaling, shape))), row_major(len(shape))
    scale = _scale_type(types.get("scale") or parse_dtype(scaling.scale_dtype))
    if scaling.symmetric and dtype.kind != "unsigned":
        if "zero_point" in types:
            raise InvalidArgument(
                f"out or dtype has a zero_point, and a symmetric {dtype.name} result has none. "
                "Leave it out, or pass symmetric=False with an integer type."
            )
        return {"scale": Outline(counts, scale, order)}
    shift = types.get("zero_point", value_type(dtype))
    if not shift.is_integer or shift.lowest > dtype.lowest or shift.highest < dtype.highest:
        raise InvalidArgument(
            f"the zero point's dtype is {shift.name}: it may be any value of the result's "
            f"{dtype.name}, so it must be an integer type that holds them all. Leave it out."
        )
    return {"scale": Outline(counts, scale, order), "zero_point": Outline(counts, shift, order)}


class _Groups(NamedTuple):
    """A stage sees each axis as two: which group, and where within it."""

    counts: tuple[int, ...]
    extents: tuple[int, ...]

    def can_split(self, layout: Layout) -> bool:
        return not any(
            dimension.blocks and 1 not in pair
            for dimension, *pair in zip(layout.dimensions, *self, strict=True)
        )

    def split(self, layout: Layout) -> Layout:
        outer, inner = [], []
        for dimension, count, extent in zip(layout.dimensions, *self, strict=True):
            stride = dimension.stride
            whole = (dimension, Dimension(1, 0))[:: -1 if count == 1 and extent != 1 else 1]
            parts = Dimension(count, stride * extent), Dimension(extent, stride)
            first, second = whole if 1 in (count, extent) else parts
            outer.append(first)
            inner.append(second)
        return Layout((*outer, *inner), layout.offset)

    def of_each(self, layout: Layout) -> Layout:
        """For a tensor with one element a group."""
        steady = [Dimension(extent, 0) for extent in self.extents]
        return Layout((*layout.dimensions, *steady), layout.offset)


class _Quantizer:
    def __init__(self, scaling: Scaling, context: Context) -> None:
        self.scaling, self.context, self.shape = scaling, context, context.shape("dst")
        pairs = zip(self.shape, _block(scaling, self.shape), strict=True)
        extents = tuple([size if extent == -1 else extent for size, extent in pairs])
        self.groups = _Groups(context.shape("dst.scale"), extents)
        self.found = [name for name in ("dst.scale", "dst.zero_point") if name in context.tensors]
        # Only a reduction that writes nothing else can be shared out among threads, or can
        # stream through columns that are too long to stay in the cache.
        layout, length = context.tensors["dst"].layout, math.prod(extents)
        is_few = math.prod(self.groups.counts) < _ENOUGH_GROUPS and length >= _LONG_GROUP
        is_tall = length >= _LONG_COLUMN and extents[layout.memory_order()[-1]] == 1
        self.takes_one_stage = self.groups.can_split(layout) and not (is_few or is_tall)

    def can_join(self, stage: Fold, values: Access) -> bool:
        """Whether `stage` gives all the values, and has no rows or has the groups for rows."""
        written = [stage.accesses[each.name] for each in stage.maths.writes]
        if [(each.buffer, each.layout) for each in written] != [(values.buffer, values.layout)]:
            return False
        if not stage.reduced_axes:
            return all(self.groups.can_split(each.layout) for each in stage.accesses.values())
        rows = [size if axis in stage.reduced_axes else 1 for axis, size in enumerate(self.shape)]
        return self.takes_one_stage and tuple(rows) == self.groups.extents and 0 not in self.shape

    def continued(self, stage: Fold) -> tuple[Builder, Expr]:
        """A builder that knows what `stage` does, and the value that it would have written."""
        builder, ((name, value),) = Builder(self.context, self.shape), stage.maths.writes
        builder.accesses.update(stage.accesses)
        builder.scalars.update(stage.scalars)
        is_raw_copy = builder.accesses[name].dtype is not builder.real
        builder.accesses[name] = self.context.tensors["dst"]  # Its name must stay taken.
        real = value.bitcast(builder.real) if is_raw_copy else builder.arithmetic.to_real(value)
        return builder, real

    def write(self, builder: Builder, value: Expr, scale: Expr, shift: Expr | None) -> Write:
        scaled = builder.arithmetic.quantize(value, scale, shift)
        return builder.rounded(within(scaled, self.context.tensors["dst"].dtype))

    def stages(self, stage: Fold) -> list[Fold]:
        (builder, value), groups, tensors = self.continued(stage), self.groups, self.context.tensors
        taken = [each.result.attribute for reduces in stage.maths.passes for each in reduces]
        reduces, *factors = fit(
            value, tensors["dst"].dtype, tensors["dst.scale"].dtype, self.scaling.symmetric,
            max(taken, default=-1) + 1,
        )  # fmt: skip
        scale, shift = factors
        assert scale is not None
        writes = (self.write(builder, value, scale, shift),) if self.takes_one_stage else ()
        accesses = {
            name: access._replace(layout=groups.split(access.layout))
            for name, access in builder.accesses.items()
            if groups.can_split(access.layout)
        }
        row_writes = list(stage.maths.row_writes)
        for name, factor in zip(self.found, factors, strict=False):
            assert factor is not None
            key = name.removeprefix("dst.")
            accesses[key] = tensors[name]._replace(layout=groups.of_each(tensors[name].layout))
            row_writes.append(Write(key, factor))
        costly = value if writes and len(walk([value])) > _CHEAP_TO_REPEAT else None
        maths = FoldMaths((*stage.maths.passes, reduces), writes, tuple(row_writes), costly)
        rank, label = len(self.shape), f"{stage.label}, with scales"
        box, rows = (*groups.counts, *groups.extents), tuple(range(rank, 2 * rank))
        finding = Fold(label, box, accesses, builder.scalars, maths, rows)
        if writes:
            return [finding]
        builder, value = self.continued(stage)
        scale, shift = builder.read("dst.scale"), builder.optional("dst.zero_point")
        return [finding, builder.map(stage.label, self.write(builder, value, scale, shift))]


def plan_with_scales(scaling: Scaling, context: Context, plan: Callable[[Context], Plan]) -> Plan:
    result, real = context.tensors["dst"], context.arithmetic.real
    shape = result.layout.shape
    values = Access(_VALUES, real, Arrangement(result.layout.memory_order()).layout(shape))
    tensors = {name: each for name, each in context.tensors.items() if name != "rounding_seed"}
    stages, temporaries = plan(
        context._replace(
            tensors={**tensors, "dst": values, SUMMED: result},
            arithmetic=context.arithmetic._replace(result=real),
        )
    )
    quantizer = _Quantizer(scaling, context)
    if len(stages) == 1 and isinstance(stages[0], Fold) and quantizer.can_join(stages[0], values):
        return Plan(tuple(quantizer.stages(stages[0])), temporaries)
    maths = FoldMaths(writes=(Write("operand1", operand("operand0", real)),))
    copy = Fold("quantize", shape, dict.fromkeys(("operand0", "operand1"), values), {}, maths)
    sizes = {**temporaries, _VALUES: real.bytes_for(math.prod(shape))}
    return Plan((*stages, *quantizer.stages(copy)), sizes)
