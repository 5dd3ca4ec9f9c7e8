"""Products of a few rows with compressed weights, whose speed is that of reading the weights.

A thread reads 16 bytes at a time down each of a few columns, which share the values of the left
side. A GPU converts integers to floats at an eighth of its speed, so a code becomes a float by
being masked into a mantissa. Scales are applied to the sums of their groups, and not to the terms.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from primforge.core.dtypes import BOOLEAN, F32, U8, U32, DType
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lesser, multiply_add, where
from primforge.ir.kernel import GroupKernel, advance, broadcast, lane_numbers, part, vector
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import ContractionMaths, operand_names
from primforge.maths.conversions import exponent_bias, storage_type
from primforge.schedule.blocks import ceiling, power_of_two
from primforge.schedule.gpu.frame import VECTOR_BYTES, Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.teams import Team
from primforge.schedule.multiply import Tile
from primforge.schedule.operands import Position
from primforge.schedule.patterns import Pattern
from primforge.schedule.product import SHORTEST_RUN, Product

_MOST_ROWS = 16
_TALLEST = 4
_WIDEST = 4
_TEAMS = 8
"""A team shares the depth of its columns. Of 32 neighbours, four read 64 bytes of each."""
_FEWEST_THREADS = _TEAMS * _TALLEST * _WIDEST
"""Each sum has a member of its team to finish it."""
_MOST_THREADS = 512
_ALWAYS = constant(True, BOOLEAN)


class DecodingRecipe(NamedTuple):
    maths: ContractionMaths
    patterns: tuple[Pattern, ...]
    long: bool
    threads: int
    height: int
    width: int
    """A thread has the sums of so many rows and columns."""
    run: int
    """How many of the steps in 16 bytes share their factors."""
    left: Vectors
    is_aligned: bool
    """Whether the weights start at a multiple of 16 bytes."""


def steps_in_a_vector(stored: DType) -> int:
    return 8 * VECTOR_BYTES // stored.storage_bits


class _Generator:
    def __init__(self, recipe: DecodingRecipe, gpu: GpuCapabilities) -> None:
        assert recipe.maths.sides is not None
        self.recipe, self.dtype, self.side = recipe, recipe.maths.total.dtype, recipe.maths.sides[1]
        self.kernel = kernel = group_kernel("decoding_product", recipe.threads, recipe.long)
        self.operands, self.name = (
            Operands(kernel, gpu, recipe.patterns),
            self.side.stored.attribute,
        )
        self.stored, rank = self.operands.patterns[self.name].dtype, len(recipe.patterns[0].steps)
        self.extents = [kernel.argument(("extent", axis)) for axis in range(rank - 3, rank)]
        # Strips of rows come last, so that they find each other's weights in the second cache.
        *self.batch, block, strip = unflatten(kernel, "tiles", kernel.group, rank - 1)
        thread = kernel.thread
        team, member = thread >> 2 & _TEAMS - 1, (thread >> 5) * 4 + (thread & 3)
        size, number = recipe.threads // _TEAMS, member * _TEAMS + team
        self.team = Team(kernel, gpu, size, adjacent=False, thread=number)
        self.top, self.first_column = strip * recipe.height, block * (recipe.width * _TEAMS) + team
        # Past an edge the last row or column is read again, which is cheaper than masking.
        self.rows = [lesser(self.top + row, self.extents[0] - 1) for row in range(recipe.height)]
        self.columns = [
            lesser(self.first_column + column * _TEAMS, self.extents[1] - 1)
            for column in range(recipe.width)
        ]

    def at(self, row: Expr, column: Expr, step: Expr) -> Position:
        return [*self.batch, row, column, step]

    def words(self, column: Expr, step: Expr) -> list[Expr]:
        address = self.operands.address(self.name, self.at(self.top, column, step))
        if self.recipe.is_aligned:
            loaded = self.kernel.load(address, U32, 4)
            return [part(loaded, number, 1) for number in range(4)]
        places = advance(address, lane_numbers(VECTOR_BYTES, self.kernel.index))
        loaded = self.kernel.load(places, U8, VECTOR_BYTES).cast(U32)
        shifted = [part(loaded, at, 1) << at % 4 * 8 for at in range(VECTOR_BYTES)]
        return [sum(shifted[at + 1 : at + 4], shifted[at]) for at in range(0, VECTOR_BYTES, 4)]

    def factor(self, factor: Expr | None, column: Expr, step: Expr) -> Expr | None:
        if factor is None:
            return None
        position, lanes = self.at(self.top, column, step), Lanes(Vectors(0), _ALWAYS)
        return self.operands.evaluate([factor.cast(self.dtype)], position, lanes, {})[0]

    def number(self, words: list[Expr], step: int, zero_point: Expr | None) -> Expr:
        """Less its zero point, and not yet scaled."""
        stored, given = self.stored, self.side.zero_point
        index, shift = divmod(step * stored.storage_bits, 32)
        word, mask = words[index], (1 << stored.bits) - 1
        if self.dtype is F32 and stored.is_integer:
            signs = sum(-stored.lowest << at for at in range(0, 32, stored.storage_bits))
            word, shift = (word ^ signs) >> (shift & 16), shift & 15
            # The power of two whose mantissa counts in ones at that place.
            base = 2.0 ** (F32.mantissa_bits - shift)
            # Told its value, NVIDIA's compiler would load it anew for every code.
            exponent = self.kernel.argument("largest_base", U32) - (shift << F32.mantissa_bits)
            biased = (word & mask << shift | exponent).bitcast(F32)
            offset = constant(base - stored.lowest, F32)
            if given is not None and given.dtype.is_integer and given.dtype.bits <= 16:
                assert zero_point is not None
                return biased - (offset + zero_point)
            value = biased - offset
        else:
            code = (word >> shift & mask).cast(storage_type(stored))
            value = self.operands.decode(self.name, code).cast(self.dtype)
        return value if zero_point is None else value - zero_point

    def multiply(self, words: list[list[Expr]], start: Expr, first: int) -> list[list[Expr]]:
        """The sums of one run, which begins `first` steps into the words."""
        recipe, lanes = self.recipe, Lanes(self.recipe.left, _ALWAYS)
        shifts = [self.factor(self.side.zero_point, each, start + first) for each in self.columns]
        tile, count = (
            Tile(self.kernel, self.dtype, 1, recipe.height, recipe.width),
            lanes.vectors.lanes,
        )
        for step in range(first, first + recipe.run, count):
            positions = [self.at(row, self.first_column, start + step) for row in self.rows]
            lines = [self.operands.evaluate([recipe.maths.left], at, lanes, {}) for at in positions]
            for lane in range(count):
                lefts = [part(broadcast(line, count), lane, 1) for (line,) in lines]
                rights = [
                    self.number(each, step + lane, shift)
                    for each, shift in zip(words, shifts, strict=True)
                ]
                tile.step(lefts.__getitem__, rights.__getitem__)
        return tile.totals()

    def generate(self) -> GroupKernel:
        kernel, recipe, steps = self.kernel, self.recipe, steps_in_a_vector(self.stored)
        totals = [
            [kernel.variable(constant(0, self.dtype)) for _ in self.columns] for _ in self.rows
        ]
        with kernel.loop(
            self.team.member * steps, self.extents[2], self.team.size * steps
        ) as start:
            words = [self.words(column, start) for column in self.columns]
            for first in range(0, steps, recipe.run):
                scales = [
                    self.factor(self.side.scale, each, start + first) for each in self.columns
                ]
                for line, sums in zip(totals, self.multiply(words, start, first), strict=True):
                    for total, each, scale in zip(line, sums, scales, strict=True):
                        total.set(multiply_add(each, 1 if scale is None else scale, total.get()))
        self.finish([vector([total.get() for total in line]) for line in totals])
        return kernel

    def finish(self, lines: list[Expr]) -> None:
        recipe, member = self.recipe, self.team.member
        lines, total = [self.team.combined("sum", line) for line in lines], constant(0, self.dtype)
        for number, (line, lane) in enumerate(itertools.product(lines, range(recipe.width))):
            total = where(member == number, part(line, lane, 1), total)
        down = member >> recipe.width.bit_length() - 1
        row, column = self.top + down, self.first_column + (member & recipe.width - 1) * _TEAMS
        valid = (down < recipe.height) & (row < self.extents[0]) & (column < self.extents[1])
        position, known = self.at(row, column, member * 0), {recipe.maths.total: total}
        self.operands.write(recipe.maths.writes, position, Lanes(Vectors(0), valid), known)


def _generate(recipe: DecodingRecipe, gpu: GpuCapabilities) -> GroupKernel:
    return _Generator(recipe, gpu).generate()


def why_not_compressed(product: Product, most_bits: int = 8) -> str | None:
    """Why the right side cannot be read 16 bytes at a time, and decoded by runs."""
    number = product.main_operand(product.maths.right)
    stored = product.stage.accesses[product.names[number]].dtype
    if stored.storage_bits > most_bits:
        return "the right side is not compressed"
    steps, starts = steps_in_a_vector(stored), [axis.steps[number] for axis in product.axes[:-1]]
    starts += [product.offsets[number], product.depth.extent]
    if product.depth.steps[number] != 1 or any(type(at) is not int or at % steps for at in starts):
        return f"the right side's columns are not contiguous multiples of {VECTOR_BYTES} bytes"
    if not product.depth.extent or product.columns.extent < 4 * _TEAMS:
        return "there is too little of the right side to occupy its teams"
    if not product.decoded_run():
        return f"the right side's groups are not multiples of {SHORTEST_RUN} steps"
    return None


def _objection(product: Product, setting: Setting) -> str | None:
    if objection := why_not_compressed(product):
        return objection
    if product.rows.extent > _MOST_ROWS:
        return "there are rows enough for tiles"
    return "the device's groups are too small" if setting.threads < _FEWEST_THREADS else None


def decoding_product(product: Product, setting: Setting) -> Launch | Declined:
    objection = _objection(product, setting)
    product = product.transposed() if objection else product
    if objection and _objection(product, setting):
        return Declined(objection)
    stage, maths, axes, gpu = product.stage, product.maths, product.axes, setting.gpu
    frame = Frame(stage.accesses, product.names, axes, product.offsets, stage.scalars, setting)
    rows, columns, depth = (axis.extent for axis in axes[-3:])
    weights = stage.accesses[operand_names(maths.right)[0]]
    steps, strips = steps_in_a_vector(weights.dtype), ceiling(rows, _TALLEST)
    height, width = ceiling(rows, strips), _WIDEST
    while width > 1 and product.matrices * strips * columns < width * _TEAMS * gpu.processors:
        width //= 2
    room = gpu.shared_bytes // maths.total.dtype.bytes_for(power_of_two(height) * _WIDEST)
    most = min(_MOST_THREADS // power_of_two(ceiling(height, 2)), gpu.group_threads, room)
    threads = max(
        _FEWEST_THREADS, min(_TEAMS * power_of_two(depth // steps), power_of_two(most + 1) // 2)
    )
    extents = [*(axis.extent for axis in product.batch), ceiling(columns, width * _TEAMS), strips]
    groups = frame.count("tiles", extents)
    frame.arguments["largest_base"] = exponent_bias(F32) + F32.mantissa_bits << F32.mantissa_bits
    recipe = DecodingRecipe(
        maths, frame.patterns, frame.is_long(groups), threads, height, width,
        math.gcd(product.decoded_run(), steps),
        frame.vectors(len(axes) - 1, operand_names(maths.left), SHORTEST_RUN),
        weights.buffer not in setting.misaligned,
    )  # fmt: skip
    detail = (
        f"{product.matrices} x ({rows} x {depth} by {depth} x {columns}), "
        f"{height} x {width} sums a thread, teams of {threads // _TEAMS}"
    )
    time = frame.nanoseconds()
    return Launch("decoding_product", detail, _generate, recipe, frame.arguments, groups, time)
