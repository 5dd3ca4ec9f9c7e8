"""A grouped product: the dense kernels, enclosed in a loop that finds each group in `ends`.

The best kernel for a few rows is not the best for many, so the groups are dealt by their length
among a few launches, each of which passes over the others'. A task is a window of all the
rows and a block of the columns. Threads therefore share out the groups that are short, and the
parts of those that are long, and nothing is planned on the host for a new routing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from primforge.ir.capabilities import Capabilities
from primforge.ir.expr import Expr, constant, greater, lesser
from primforge.ir.kernel import Kernel, integer
from primforge.ir.launch import Launch
from primforge.ir.stage import Contraction, Write
from primforge.schedule.blocks import ceiling
from primforge.schedule.cpu import sweeps
from primforge.schedule.cpu.costs import product_nanoseconds, vector_widths
from primforge.schedule.cpu.operands import Operands
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO
from primforge.schedule.cpu.workspace import OuterRecipe
from primforge.schedule.enclosure import Enclosure
from primforge.schedule.groups import (
    COLUMNS,
    DEPTH,
    GROUPS,
    LONGEST,
    ROWS,
    Ends,
    GroupedRecipe,
    ends_arguments,
    stand_in,
    whole_product,
    zeros_for,
)
from primforge.schedule.patterns import Pattern, describe_product
from primforge.schedule.product import Product

_ONE_STRIP = (8, 6, 4, 3, 2)
_FEW_STRIPS = (16, 12, 8)
# A tile of dot products multiplies as if every group filled it, and weights that are read as they
# lie are read in longer runs for fewer rows. These kernels are small, so there may be more of them.
_FINER_LENGTHS = {"dot_product": (1, 2, 4, 6, 8, 12), "direct_product": (1, 3, 6, 12)}
_MANY_ROWS = 256
_SHORTEST_TRANSPOSE = 8
"""Staging by transposing reads so many lines at once, which a group must then have."""
_WINDOWS_PER_CORE = 16
_ROW_BLOCKS = "grid", ROWS + 1

Choose = Callable[[Product], Launch]
"""The rules for a dense product."""


class _FillRecipe(NamedTuple):
    writes: tuple[Write, ...]
    total: Expr
    patterns: tuple[Pattern, ...]


def _generate_fill(recipe: _FillRecipe, cpu: Capabilities) -> Kernel:
    """The writes of one matrix whose sums have no terms, as one task."""
    kernel, values = Kernel("fill"), [write.value for write in recipe.writes]
    operands = Operands(kernel, cpu, recipe.patterns)
    ranges = [Range(axis, ZERO, kernel.argument(("extent", axis))) for axis in (ROWS, COLUMNS)]
    widths = vector_widths(cpu, values, recipe.patterns, COLUMNS)[-1:]
    nothing = {recipe.total: constant(0, recipe.total.dtype)}
    for position, span, known in sweeps.along_rows(
        operands, values, [ZERO] * 4, ranges[0], ranges[1], widths
    ):
        operands.write(recipe.writes, position, span, {**known, **nothing})
    return kernel


def _rounded_up(count: Expr, size: Expr) -> Expr:
    return (count + size - 1) // size


def _cut_in_strips(kernel: Kernel, inner: Enclosure, rows: Expr) -> Expr:
    """Tell the outer-product kernel what `contractions` would have, and count its blocks."""
    strips, most = (
        _rounded_up(rows, kernel.argument("tallest")),
        kernel.argument("strips_per_block"),
    )
    blocks = kernel.let(_rounded_up(strips, most))
    per_block = _rounded_up(strips, blocks)
    inner.set("strips", strips)
    inner.set("height", rows // strips)
    inner.set("taller", rows % strips)
    inner.set("strips_per_block", per_block)
    inner.set("prefetch_pace", _rounded_up(kernel.argument("prefetch_pace") * most, per_block))
    inner.set(_ROW_BLOCKS, blocks)
    return blocks


def _generate_by_rows(recipe: GroupedRecipe, cpu: Capabilities) -> Kernel:
    kernel: Kernel = recipe.generate(recipe.inner, cpu)
    inner, ends = Enclosure(kernel, recipe.inner.patterns), Ends(kernel)
    windows, size = kernel.argument("windows"), kernel.argument("window_rows")
    with kernel.loop(kernel.first_task, kernel.last_task, never_empty=True) as task:
        part = kernel.let(task // windows)
        low = kernel.let((task - part * windows) * size)
        cursor = kernel.variable(ends.first_with(lambda _, end: end > low))
        with kernel.repeat() as walk:
            group = cursor.get()
            start, rows = ends.range(group)
            with kernel.when(ends.takes(rows)):
                has_strips = isinstance(recipe.inner, OuterRecipe)
                blocks = _cut_in_strips(kernel, inner, rows) if has_strips else integer(1)
                # The window has the same share of a group's blocks as it has of its rows.
                first, stop = (
                    kernel.let(_rounded_up(lesser(greater(edge - start, 0), rows) * blocks, rows))
                    for edge in (low, low + size)
                )
                with kernel.when(first < stop):
                    inner.move(GROUPS, group)
                    inner.move(ROWS, start)
                    inner.set(("extent", ROWS), rows)
                    inner.run(part * blocks + first, part * blocks + stop, kernel.scratch)
            cursor.set(group + 1)
            walk.condition = (group + 1 < ends.count) & (start + rows < low + size)
    return kernel


def _generate_by_depth(recipe: GroupedRecipe, cpu: Capabilities) -> Kernel:
    kernel: Kernel = recipe.generate(recipe.inner, cpu)
    inner, ends = Enclosure(kernel, recipe.inner.patterns), Ends(kernel)
    with kernel.loop(kernel.first_task, kernel.last_task, never_empty=True) as task:
        # Neighbouring tasks are of different groups, so that each thread has some of a long one.
        part = kernel.let(task // ends.count)
        group = kernel.let(task - part * ends.count)
        start, depth = ends.range(group)
        with kernel.when(ends.takes(depth)):
            inner.move(GROUPS, group)
            inner.move(DEPTH, ends.inside(start))
            inner.set(("extent", DEPTH), depth)
            inner.set(("scalar", "depth"), depth)
            inner.run(part, part + 1, kernel.scratch)
    return kernel


def _generate_spare_rows(recipe: _FillRecipe, cpu: Capabilities) -> Kernel:
    kernel = _generate_fill(recipe, cpu)
    inner, ends = Enclosure(kernel, recipe.patterns), Ends(kernel)
    last = ends.of(ends.count - 1)
    with kernel.when(last < ends.total):
        inner.move(ROWS, last)
        inner.set(("extent", ROWS), ends.total - last)
        inner.run(kernel.scratch)
    return kernel


def _fill(product: Product, writes: tuple[Write, ...], nanoseconds: float) -> Launch:
    description = describe_product(product)
    recipe = _FillRecipe(writes, product.maths.total, description.patterns)
    serial = description.shares_bytes([write.name for write in writes])
    arguments = description.arguments
    return Launch("fill", "no terms", _generate_fill, recipe, arguments, 1, nanoseconds, 0, serial)


def _count(launch: Launch, name: Hashable) -> int:
    """An extent of its grid of tasks, which is 1 along an axis that it does not cut."""
    count = launch.arguments.get(name, 1)
    assert isinstance(count, int)
    return count


def _enclosed(stage: Contraction, launch: Launch, shortest: int, longest: int) -> Launch:
    """A stand-in's launch, for the groups of these lengths. It has the tasks of one of them."""
    assert stage.groups is not None
    axis, whole = stage.groups.axis, whole_product(stage)
    arguments = {**launch.arguments, **ends_arguments(stage, shortest, longest)}
    for name, value in describe_product(whole).arguments.items():
        if isinstance(name, tuple) and name[-1] == "offset":
            arguments[name] = value
    for name in whole.names:
        # The rules may have exchanged the rows and the columns, but not this axis.
        arguments[name, axis, "start"] = stage.accesses[name].layout.dimensions[axis].start
    lengths = f"{shortest} or more" if longest == LONGEST else f"{shortest} to {longest}"
    return launch._replace(
        detail=f"groups of {lengths} {'rows' if axis == ROWS else 'steps'}, as {launch.detail}",
        generate=_generate_by_rows if axis == ROWS else _generate_by_depth,
        recipe=GroupedRecipe(launch.generate, launch.recipe, axis),
        arguments=arguments,
        tasks=launch.tasks // _count(launch, ("grid", GROUPS)),
    )


def _with_every_height(launch: Launch, shortest: int, longest: int) -> Launch:
    if not isinstance(launch.recipe, OuterRecipe):
        return launch
    tallest = launch.recipe.heights[0]
    counts = range(shortest, min(longest, shortest + tallest**2) + 1)
    strips = [(rows, ceiling(rows, tallest)) for rows in counts]
    heights = {each for rows, count in strips for each in (rows // count, ceiling(rows, count))}
    recipe = launch.recipe._replace(heights=tuple(sorted(heights, reverse=True)))
    if recipe.left == "staged by transposing" and shortest < _SHORTEST_TRANSPOSE:
        recipe = recipe._replace(left="staged")
    return launch._replace(recipe=recipe, arguments={**launch.arguments, "tallest": tallest})


def _lengths(launch_for: Callable[[int], Launch]) -> list[int]:
    """The longest group of each launch: the lengths at which the dense rules change their mind."""

    def is_like(rows: int, other: int) -> bool:
        return launch_for(rows).implementation == launch_for(other).implementation

    def has_one_strip(rows: int) -> bool:
        recipe = launch_for(rows).recipe
        return not isinstance(recipe, OuterRecipe) or recipe.is_lone

    if finer := _FINER_LENGTHS.get(launch_for(1).implementation):
        return [*itertools.takewhile(lambda rows: is_like(rows, 1), finer), LONGEST]
    one = next(filter(has_one_strip, _ONE_STRIP), 1)
    few = (rows for rows in _FEW_STRIPS if rows > one and is_like(rows, one + 1))
    return [one, *itertools.islice(few, 1), LONGEST]


def _by_rows(stage: Contraction, cpu: Capabilities, choose: Choose) -> Iterator[Launch]:
    groups, total, _, depth = stage.shape

    @functools.cache
    def launch_for(longest: int) -> Launch:
        rows = min(longest, _MANY_ROWS)
        product = stand_in(stage, min(groups, ceiling(total, rows)), rows)
        launch = choose(product) if depth else _fill(product, stage.maths.writes, 0)
        share = total / (rows * product.matrices)
        return launch._replace(nanoseconds=launch.nanoseconds * share)

    shortest = 1
    for longest in _lengths(launch_for) if depth else [LONGEST]:
        if shortest > total:
            break
        launch = _with_every_height(launch_for(longest), shortest, longest)
        launch = _enclosed(stage, launch, shortest, longest)
        parts = launch.tasks // _count(launch, _ROW_BLOCKS)
        size = max(shortest, ceiling(total, _WINDOWS_PER_CORE * cpu.cores))
        windows = ceiling(total, size)
        arguments = {**launch.arguments, "windows": windows, "window_rows": size}
        yield launch._replace(arguments=arguments, tasks=parts * windows)
        shortest = longest + 1
    spare = _fill(stand_in(stage, 1, total), zeros_for(stage), 0)
    yield _enclosed(stage, spare, 0, LONGEST)._replace(
        detail="zeros in the rows after the last group",
        generate=_generate_spare_rows,
        recipe=spare.recipe,
    )


def _by_depth(stage: Contraction, cpu: Capabilities, choose: Choose) -> Iterator[Launch]:
    groups, total = stage.shape[GROUPS], stage.shape[DEPTH]
    # An odd depth ends inside a word, as a group may.
    product = stand_in(stage, groups, total | 1)
    if total:
        dense = choose(product)
        launches = [_enclosed(stage, dense, 1, LONGEST)]
        if isinstance(dense.recipe, OuterRecipe) and dense.recipe.right == "staged by transposing":
            gathering = dense._replace(recipe=dense.recipe._replace(right="staged"))
            launches = [
                _enclosed(stage, gathering, 1, _SHORTEST_TRANSPOSE - 1),
                _enclosed(stage, dense, _SHORTEST_TRANSPOSE, LONGEST),
            ]
        for each in launches:
            yield each._replace(tasks=each.tasks * groups, nanoseconds=each.nanoseconds / groups)
    writing = product_nanoseconds(stand_in(stage, groups, 0), cpu)
    yield _enclosed(stage, _fill(product, stage.maths.writes, writing), 0, 0)._replace(tasks=groups)


def grouped_product(stage: Contraction, cpu: Capabilities, choose: Choose) -> Iterator[Launch]:
    assert stage.groups is not None
    return (_by_rows if stage.groups.axis == ROWS else _by_depth)(stage, cpu, choose)
