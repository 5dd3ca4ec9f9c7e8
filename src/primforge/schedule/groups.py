"""What the grouped products of all engines share: reading `ends`, and a group's stand-in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from primforge.core.dtypes import POINTER, S32
from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.ir.kernel import NamedArguments, advance
from primforge.ir.launch import Address
from primforge.ir.stage import Contraction, Write
from primforge.maths.conversions import value_type
from primforge.schedule.nest import whole_axis
from primforge.schedule.product import Product, names_of

GROUPS, ROWS, COLUMNS, DEPTH = range(4)
LONGEST = S32.highest
"""No group is longer, since `ends` cannot say more."""


class GroupedRecipe(NamedTuple):
    generate: Callable[[Any, Any], Any]
    inner: Any
    """The recipe of the kernel that multiplies one group."""
    axis: int


class Ends:
    """The host checks them, and they may change after that: so each is held within the axis."""

    def __init__(self, kernel: NamedArguments) -> None:
        self._kernel = kernel
        self.count, self.total = kernel.argument("groups"), kernel.argument("grouped_extent")

    def of(self, group: Expr) -> Expr:
        kernel = self._kernel
        address = advance(
            kernel.argument("ends", POINTER), group * kernel.argument("ends_step"), S32
        )
        return lesser(greater(kernel.load(address, S32), 0).cast(kernel.index), self.total)

    def range(self, group: Expr) -> tuple[Expr, Expr]:
        """Where a group starts, and its length."""
        start = self._kernel.let(where(group > 0, self.of(greater(group - 1, 0)), 0))
        return start, self._kernel.let(greater(self.of(group) - start, 0))

    def inside(self, start: Expr) -> Expr:
        """For an empty group at the end: an axis of one step may have a stride in any operand."""
        return where(start < self.total, start, 0)

    def first_with(self, holds: Callable[[Expr, Expr], Expr]) -> Expr:
        """The first group of which, with its end, something `holds`; the last if there is none."""
        low, high = self._kernel.variable(0), self._kernel.variable(self.count - 1)
        with self._kernel.repeat() as search:
            least, most = low.get(), high.get()
            middle = least + (most - least >> 1)
            found = holds(middle, self.of(middle)) | (middle == most)
            low.set(where(found, least, middle + 1))
            high.set(where(found, middle, most))
            search.condition = low.get() < high.get()
        return low.get()

    def takes(self, length: Expr) -> Expr:
        """Whether a group is for this launch. Others have the groups of other lengths."""
        argument = self._kernel.argument
        return (argument("shortest_group") <= length) & (length <= argument("longest_group"))


def ends_arguments(
    stage: Contraction, shortest: int = 0, longest: int = LONGEST
) -> dict[Hashable, Address | float]:
    assert stage.groups is not None
    buffer, dtype, layout = stage.accesses[stage.groups.ends]
    return {
        "ends": Address(buffer, dtype.bytes_for(layout.offset)),
        "ends_step": layout.dimensions[GROUPS].stride,
        "groups": stage.shape[GROUPS],
        "grouped_extent": stage.shape[stage.groups.axis],
        "shortest_group": shortest,
        "longest_group": longest,
    }


def whole_product(stage: Contraction) -> Product:
    """With its four axes as they are, where `product_of` would merge them."""
    assert stage.groups is not None
    names = names_of(stage.maths)
    layouts = [stage.accesses[name].layout for name in names]
    groups, *others = (
        whole_axis(size, [layout.dimensions[number] for layout in layouts])
        for number, size in enumerate(stage.shape)
    )
    rows, columns, depth = others
    keeps_sides = stage.groups.axis == ROWS
    return Product(stage, stage.maths, names, [groups], rows, columns, depth, None, keeps_sides)


def stand_in(stage: Contraction, count: int, length: int) -> Product:
    """`count` groups of one length, by which the usual rules choose a kernel.

    A group may start anywhere, so this one starts inside every block and every byte. Its addresses
    are therefore not the true ones, which must take their place among a launch's arguments.
    """
    assert stage.groups is not None
    axis, shape, accesses = stage.groups.axis, list(stage.shape), {}
    shape[GROUPS], shape[axis] = count, length
    for name, access in stage.accesses.items():
        dimensions, offset = list(access.layout.dimensions), access.layout.offset
        _, stride, blocks, start, _ = dimensions[axis]
        dimensions[axis] = Dimension(length, stride, blocks, start | bool(blocks))
        if access.dtype.storage_bits < 8 and (stride % 2 or any(each % 2 for _, each in blocks)):
            offset |= 1
        accesses[name] = access._replace(layout=Layout(tuple(dimensions), offset))
    return whole_product(stage._replace(shape=tuple(shape), accesses=accesses))


def zeros_for(stage: Contraction) -> tuple[Write, ...]:
    """What becomes of the rows that lie after the last group."""
    return tuple(
        Write(name, constant(0, value_type(stage.accesses[name].dtype)))
        for name, _ in stage.maths.writes
    )
