"""A `WindowProduct` as the schedules of every engine see it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from primforge.ir.expr import Expr
from primforge.ir.stage import Access, WindowProduct, operand_names
from primforge.schedule.nest import Axis, whole_axis
from primforge.schedule.product import names_of


class Sizes(NamedTuple):
    batch: int
    source: tuple[int, ...]
    result: tuple[int, ...]
    taps: tuple[int, ...]
    groups: int
    columns: int
    """Of one group, as `depth` is."""
    depth: int

    @staticmethod
    def of(stage: WindowProduct) -> Sizes:
        shape, axes, groups = stage.shape, stage.axes, stage.groups
        spatial = (shape[each.start : each.stop] for each in (axes.source, axes.result, axes.taps))
        source, result, taps = spatial
        columns, depth = shape[axes.column] // groups, shape[axes.depth]
        return Sizes(shape[0], source, result, taps, groups, columns, depth)

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.result)


def most_taps(stage: WindowProduct, *, with_padding: bool = False) -> list[int]:
    """Along each axis, how many taps of one window can meet the source."""
    sizes, found = Sizes.of(stage), []
    for window, size, taps in zip(stage.windows, sizes.source, sizes.taps, strict=True):
        common = math.gcd(window.dilation, window.spacing)
        on_the_grid = -(-taps * common // window.spacing)
        within = -(-size * common // window.dilation)
        found.append(on_the_grid if with_padding else min(on_the_grid, within))
    return found


def stored(stage: WindowProduct, side: Expr) -> Access:
    """The tensor of one side, as opposed to its scales and zero points."""
    return stage.accesses[operand_names(side)[0]]


def loops_of(stage: WindowProduct, extra: Iterable[str] = ()) -> tuple[list[str], list[Axis]]:
    """The operands, the result first, and a loop for each axis."""
    names = list(dict.fromkeys([*names_of(stage.maths), *extra]))
    layouts = [stage.accesses[name].layout for name in names]
    return names, [
        whole_axis(size, [layout.dimensions[number] for layout in layouts])
        for number, size in enumerate(stage.shape)
    ]


def window_arguments(stage: WindowProduct) -> dict[Hashable, int]:
    """Taps that meet the source are `tap_step` apart, and meet elements `source_step` apart."""
    sizes = Sizes.of(stage)
    arguments: dict[Hashable, int] = {"group_columns": sizes.columns, "group_depth": sizes.depth}
    for axis, window in enumerate(stage.windows):
        common = math.gcd(window.dilation, window.spacing)
        steps = {"tap_step": window.spacing // common, "source_step": window.dilation // common}
        arguments |= {(name, axis): value for name, value in (window._asdict() | steps).items()}
    return arguments
