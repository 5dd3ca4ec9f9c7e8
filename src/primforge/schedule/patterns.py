"""What a kernel is told about its operands while it is generated, and what only at run time.

A pattern keeps of each stride only what changes the instructions: whether it is 0, 1 or anything
else. The numbers themselves are arguments, so one kernel serves every size.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from primforge.core.dtypes import INDEX, DType
from primforge.core.layout import Dimension
from primforge.ir.launch import Address
from primforge.ir.stage import Access
from primforge.schedule.nest import Axis, Step
from primforge.schedule.product import Product

Stride: TypeAlias = Literal["zero", "unit", "reversed", "any"]

_STRIDES: dict[Step, Stride] = {0: "zero", 1: "unit", -1: "reversed"}
_LONGEST_RUN = 16


class Blocked(NamedTuple):
    """An axis whose index must be taken apart into digits."""

    blocks: int
    innermost: Stride
    run: int
    """Aligned runs of this many indices (a power of two) stay within one innermost block."""
    powers_of_two: bool


class Pattern(NamedTuple):
    name: str
    dtype: DType
    steps: tuple[Stride | Blocked, ...]
    paired: bool
    """Of a 4-bit operand: only an innermost index can make an offset odd."""


class Description(NamedTuple):
    patterns: tuple[Pattern, ...]
    arguments: dict[Hashable, Address | float]

    def shares_bytes(self, written: Sequence[str]) -> bool:
        """Whether two tasks could write the two halves of one byte."""
        return any(
            pattern.dtype.storage_bits < 8 and not pattern.paired and pattern.name in written
            for pattern in self.patterns
        )


def _blocked(
    step: Dimension, key: tuple[str, int], arguments: dict[Hashable, Address | float]
) -> Blocked:
    arguments[key], arguments[*key, "start"] = step.stride, step.start
    for level, (extent, stride) in enumerate(reversed(step.blocks)):
        arguments[*key, "extent", level], arguments[*key, "stride", level] = extent, stride
        arguments[*key, "shift", level] = extent.bit_length() - 1
    extent, stride = step.blocks[-1]
    return Blocked(
        len(step.blocks),
        "any" if stride < 0 else _STRIDES.get(stride, "any"),
        math.gcd(extent, step.start, _LONGEST_RUN),
        all(extent.bit_count() == 1 for extent, _ in step.blocks),
    )


def _is_paired(offset: int, steps: Sequence[Step], lane_axes: Sequence[int]) -> bool:
    odd = []
    for number, step in enumerate(steps):
        if isinstance(step, Dimension):
            *outer, (extent, stride) = step.blocks
            if any(each % 2 for each in (step.stride, *(stride for _, stride in outer))):
                return False
            step = stride if stride % 2 == 0 or (extent % 2, step.start % 2) == (0, 0) else 3
        if step % 2:
            odd.append((number in lane_axes, step))
    return offset % 2 == 0 and odd in ([], [(True, 1)])


def describe(
    accesses: Mapping[str, Access],
    names: Sequence[str],
    axes: Sequence[Axis],
    offsets: Sequence[int],
    scalars: Mapping[str, float],
    *,
    inner: int,
    lane_axes: Sequence[int],
) -> Description:
    """Patterns and arguments for these loops, of which the last `inner` deserve their own code.

    Tasks and vectors start at even indices along `lane_axes`.
    """
    arguments: dict[Hashable, Address | float] = {
        ("scalar", name): scalars[name] for name in scalars
    }
    for number, axis in enumerate(axes):
        arguments["extent", number] = axis.extent
    patterns = []
    for operand, (name, offset) in enumerate(zip(names, offsets, strict=True)):
        buffer, dtype, _ = accesses[name]
        steps: list[Stride | Blocked] = []
        for number, axis in enumerate(axes):
            step = axis.steps[operand]
            if isinstance(step, Dimension):
                steps.append(_blocked(step, (name, number), arguments))
                continue
            arguments[name, number] = step
            steps.append(_STRIDES.get(step, "any") if number >= len(axes) - inner else "any")
        if dtype is INDEX:
            arguments[name, "offset"], paired = offset, False
        elif dtype.storage_bits < 8:
            arguments[name], arguments[name, "offset"] = Address(buffer, 0), offset
            paired = _is_paired(offset, [axis.steps[operand] for axis in axes], lane_axes)
        else:
            arguments[name], paired = Address(buffer, dtype.bytes_for(offset)), False
        patterns.append(Pattern(name, dtype, tuple(steps), paired))
    return Description(tuple(patterns), arguments)


def describe_product(product: Product) -> Description:
    stage, lane_axes = product.stage, [len(product.batch) + 1, len(product.batch) + 2]
    return describe(
        stage.accesses, product.names, product.axes, product.offsets, stage.scalars,
        inner=3, lane_axes=lane_axes,
    )  # fmt: skip


def grid(arguments: dict[Hashable, Address | float], extents: Sequence[int]) -> int:
    """Add the arguments that `vectors.tasks` reads, and count the tasks."""
    for number, extent in enumerate(extents):
        arguments["grid", number] = extent
    return math.prod(extents)
