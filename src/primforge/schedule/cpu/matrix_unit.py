"""The multiply kernel on a matrix unit, whose registers each hold 16 lines of 64 bytes.

It takes both sides in the words of the vector instruction, so the same packed weights serve both.
Four registers hold a tile's sums, and two each side. They cannot be read but through memory, from
where the vector units finish one tile, a few rows at a time, while the unit multiplies the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from primforge.core.dtypes import POINTER, S64, U8, U32, U64
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, greater, lesser, where
from primforge.ir.kernel import Kernel, advance, integer, vector
from primforge.schedule.cpu.sweeps import Range
from primforge.schedule.cpu.vectors import ZERO, Span, load_span

LINES, LINE_BYTES = 16, 64
HEIGHT = WIDTH = 2 * LINES
"""Of the largest tile."""

CYCLES_A_STEP = 80
"""For four products of whole registers. The vector instructions take 500 to 1,000."""
CYCLES_A_LINE = 4
"""To copy a cache line, or to bring one nearer."""
CYCLES_A_TASK = 600
CYCLES_A_SHARED_ROW = 25
"""For each doubling of the team: those that write parts of a row prefetch each other's lines."""

_LONGEST_LINE = 8192
_MOST_CHUNKS_TO_JOIN = 2
_LEFT, _RIGHT = 4, 6
"""The first register of each side."""


class Lines(NamedTuple):
    start: Expr
    stride: Expr
    """In bytes, like everything here."""

    def moved(self, lines: Expr | int = 0, sideways: Expr | int = 0) -> Lines:
        return Lines(advance(self.start, self.stride * lines + sideways), self.stride)


class Stretch(NamedTuple):
    """Of the depth. A line of the left side is a row; one of the right, a word of each column."""

    left: Lines
    right: Lines
    length: Expr
    """Of a row."""


def longest_chunk(dot: DotProduct, rows: int, depth: int, cpu: Capabilities) -> int:
    """The depth of a strip that stays in the first cache, where that is worth a cut."""
    size = dot.left.bits // 8
    if rows <= LINES:  # It waits for the right side, which comes fastest in long runs.
        return _LONGEST_LINE // size
    longest = 2 * cpu.level1_bytes // 3 // HEIGHT // size
    return depth if depth <= _MOST_CHUNKS_TO_JOIN * longest else longest


def _aligned(kernel: Kernel, lines: int, size: int) -> Lines:
    start = kernel.allocate(lines * size + LINE_BYTES).cast(S64)
    return Lines((start + (LINE_BYTES - 1) & -LINE_BYTES).cast(POINTER), integer(size))


class MatrixUnit:
    def __init__(self, kernel: Kernel, dot: DotProduct, step: Expr, cpu: Capabilities) -> None:
        """`step` is how many bytes of a row one multiplication takes."""
        self._kernel, self._instruction, self._cpu = kernel, dot.on_matrix_unit, cpu
        self._step_bytes, self._shapes = step, kernel.allocate(LINE_BYTES)
        self._left_tail = _aligned(kernel, HEIGHT, LINE_BYTES)
        self._right_tail = _aligned(kernel, LINES, 2 * LINE_BYTES)
        self.finished = _aligned(kernel, HEIGHT, 2 * LINE_BYTES)
        """A place for the sums of one tile."""
        self._rows, self._tops, self._is_wide = ZERO, [ZERO], ZERO != 0
        self._configured = kernel.variable(0)

    def begin(self) -> None:
        """Only short loops may follow: a signal's handler, run from a long one, could use tiles."""
        self._configured = self._kernel.variable(0)

    def configure(self, rows: Expr) -> None:
        """A tall strip is cut in halves, which share a row if there is an odd number."""
        kernel, step = self._kernel, self._step_bytes
        half = kernel.let(where(rows > LINES, (rows + 1) >> 1, rows))
        self._rows, self._tops = rows, [ZERO, kernel.let(rows - half)]
        with kernel.when(half != self._configured.get()):
            # Palette 1, then 16 bits for the width of each register, and 8 for its height.
            sums = LINE_BYTES * 0x0001_0001_0001_0001
            sides = step * 0x0001_0001 + (LINE_BYTES * 0x0001_0001 << 32)
            heights = half * 0x0101_0101_0101 + (step >> 2) * (0x0101 << 8 * _RIGHT)
            words: list[Expr | int] = [1, 0, sums, sides, 0, 0, heights, 0]
            kernel.store(self._shapes, vector([integer(word) for word in words]))
            kernel.call("configure_tiles", self._shapes)
            self._configured.set(half)

    def release(self) -> None:
        """Until then, each switch of threads would save 8 KiB more."""
        self._kernel.call("release_tiles")

    def start(self, columns: Expr, earlier: Lines | None = None, resumes: Expr = ZERO != 0) -> None:
        """A tile of the strip, with so many columns."""
        self._is_wide = self._kernel.let(columns > LINES)
        with self._kernel.when(resumes):
            for register, place in self._sums(earlier or self.finished):
                self._kernel.call("load_tile", register, *place)
        with self._kernel.otherwise():
            for number in range(_LEFT):
                self._kernel.call("zero_tile", integer(number))

    def steps(self, stretch: Stretch) -> Iterator[Expr]:
        """Multiply. The caller's `for` body follows each step, and runs once if there is none."""
        kernel, step, (left, right, length) = self._kernel, self._step_bytes, stretch
        with kernel.loop(0, length, step, never_empty=True, is_short=True) as at:
            here = left.moved(0, at), right.moved(at >> 2)
            with kernel.when(at + step <= length):
                self._step(*here)
            with kernel.otherwise(), kernel.when(at < length):
                self._pad(Stretch(*here, length - at))
                self._step(self._left_tail, self._right_tail)
            yield at

    def store(self, sums: Lines) -> None:
        for register, place in self._sums(sums):
            self._kernel.call("store_tile", register, *place)

    def _both(self, condition: Expr) -> Iterator[int]:
        yield 0
        with self._kernel.when(condition):
            yield 1

    def _sums(self, sums: Lines) -> Iterator[tuple[Expr, Lines]]:
        for half in self._both(self._rows > LINES):
            for side in self._both(self._is_wide):
                yield integer(2 * half + side), sums.moved(self._tops[half], side * LINE_BYTES)

    def _one_or_two(self, has_two: Expr) -> Iterator[range]:
        with self._kernel.when(has_two):
            yield range(2)
        with self._kernel.otherwise():
            yield range(1)

    def _step(self, left: Lines, right: Lines) -> None:
        """The right side passes through the first cache without taking the strip's place."""
        call = self._kernel.call
        for halves in self._one_or_two(self._rows > LINES):
            for sides in self._one_or_two(self._is_wide):
                call("load_tile", integer(_LEFT), *left)
                for side in sides:
                    call("stream_tile", integer(_RIGHT + side), *right.moved(0, side * LINE_BYTES))
                if len(halves) > 1:
                    call("load_tile", integer(_LEFT + 1), *left.moved(self._tops[1]))
                for side, half in itertools.product(sides, halves):
                    registers = 2 * half + side, _LEFT + half, _RIGHT + side
                    call(self._instruction, *map(integer, registers))

    def _pad(self, rest: Stretch) -> None:
        """Both sides need zeros: what follows may be a NaN, or not be there at all."""
        kernel, span = self._kernel, Span(0, LINE_BYTES, rest.length)
        with kernel.loop(0, self._rows, never_empty=True, is_short=True) as row:
            line = load_span(kernel, self._cpu, rest.left.moved(row).start, U8, span)
            kernel.store(self._left_tail.moved(row).start, line)
        with kernel.loop(0, LINES, never_empty=True, is_short=True) as number:
            bits = (8 * greater(lesser(rest.length - 4 * number, 4), 0)).cast(U64)
            source = rest.right.moved(lesser(number, (rest.length - 1) >> 2))
            for side in self._both(self._is_wide):
                words = kernel.load(advance(source.start, side * LINE_BYTES), U32, LINES)
                padded = words & ((1 << bits) - 1).cast(U32)
                kernel.store(self._right_tail.moved(number, side * LINE_BYTES).start, padded)


class Backlog:
    """The rows of the last tile that are still to be finished."""

    def __init__(self, kernel: Kernel, finish: Callable[[Range, Expr, Expr, Expr], None]) -> None:
        """`finish` takes some rows, and then the tile's top and its first and stop column."""
        self._kernel, self._finish = kernel, finish
        self._variables = [kernel.variable(0) for _ in range(5)]

    def add(self, rows: Range, top: Expr, columns: Range) -> None:
        """There must be none."""
        for variable, value in zip(self._variables, (*rows[1:], top, *columns[1:]), strict=True):
            variable.set(value)

    def work(self, rows: Expr | int = HEIGHT) -> None:
        first, stop, *place = (variable.get() for variable in self._variables)
        with self._kernel.when(first < stop):
            reached = self._kernel.let(lesser(first + rows, stop))
            self._finish(Range(0, first, reached), *place)
            self._variables[0].set(reached)


def tiles_of(kernel: Kernel, block: Range, width: int) -> Iterator[tuple[Expr, Range]]:
    """The first column of each panel, and the columns of each of its tiles."""
    with kernel.loop(*block[1:], width, never_empty=True, is_short=True) as panel:
        edge = kernel.let(lesser(panel + width, block.stop))
        with kernel.loop(panel, edge, WIDTH, never_empty=True, is_short=True) as column:
            yield panel, Range(block.axis, column, kernel.let(lesser(column + WIDTH, edge)))


def next_tile(block: Range, stop: Expr) -> tuple[Expr, Expr]:
    """How many rows lower it is, and its first column. Other threads write beside the block."""
    goes_on = stop < block.stop
    return where(goes_on, ZERO, HEIGHT), where(goes_on, stop, block.first)


def pieces_of(
    kernel: Kernel, columns: Range, widths: Sequence[int], panel_width: int
) -> Iterator[Iterable[tuple[Expr, Span]]]:
    """A tile's columns in vectors: all side by side if it is whole, and else one at a time."""
    axis, first, stop = columns
    if panel_width >= WIDTH:
        lanes = min(widths[0], WIDTH) if panel_width % WIDTH == 0 else min(widths[-1], LINES)
        with kernel.when(stop - first == WIDTH):
            yield [(first + at, Span(axis, lanes)) for at in range(0, WIDTH, lanes)]
    lanes = min(widths[-1], LINES)
    with kernel.when(stop - first < WIDTH), kernel.loop(first, stop, lanes, is_short=True) as at:
        yield [(at, Span(axis, lanes, lesser(stop - at, lanes)))]
