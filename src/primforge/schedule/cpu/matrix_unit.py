"""The multiply kernel on a matrix unit, whose registers each hold 16 lines of 64 bytes.

It takes both sides in the words of the vector instruction, so the same packed weights serve both.
Four registers hold sums, and two each side. They cannot be read but through memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from primforge.core.dtypes import U8, U32, U64
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.expr import Expr, greater, lesser, where
from primforge.ir.kernel import Kernel, advance, integer, vector
from primforge.schedule.cpu.vectors import Span, load_span

LINES, LINE_BYTES = 16, 64
HEIGHT = 2 * LINES
"""Of the tallest strip."""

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


def longest_chunk(dot: DotProduct, cpu: Capabilities) -> int:
    """The depth of a strip that stays in the first cache."""
    return cpu.level1_bytes // HEIGHT * 8 // dot.left.bits


class MatrixUnit:
    def __init__(self, kernel: Kernel, dot: DotProduct, vectors: int, cpu: Capabilities) -> None:
        self._kernel, self._instruction, self._cpu = kernel, dot.on_matrix_unit, cpu
        self._pairs = [range(at, min(at + 2, vectors)) for at in range(0, vectors, 2)]
        self._shapes = kernel.allocate(LINE_BYTES)
        self._left_tail = Lines(kernel.allocate(HEIGHT * LINE_BYTES), integer(LINE_BYTES))
        self._right_tail = Lines(kernel.allocate(LINES * 2 * LINE_BYTES), integer(2 * LINE_BYTES))
        self._rows, self._tops = integer(0), [integer(0)]

    def configure(self, rows: Expr) -> None:
        """Only short loops may follow: a signal's handler, run from a long one, could undo this.

        A tall strip is cut in halves, which share a row if there is an odd number.
        """
        half = where(rows > LINES, (rows + 1) >> 1, rows)
        self._rows, self._tops = rows, [integer(0), self._kernel.let(rows - half)]
        # Palette 1, then 16 bits for the width of each register, and 8 for its height.
        widths = LINE_BYTES * 0x0001_0001_0001_0001
        heights = half * 0x0101_0101_0101 + (LINES * 0x0101 << 8 * _RIGHT)
        words: list[Expr | int] = [1, 0, widths, widths, 0, 0, heights, 0]
        self._kernel.store(self._shapes, vector([integer(word) for word in words]))
        self._kernel.call("configure_tiles", self._shapes)

    def release(self) -> None:
        """Until then, each switch of threads would save 8 KiB more."""
        self._kernel.call("release_tiles")

    def multiply(
        self,
        stretches: Callable[[], Iterable[Stretch]],
        sums: Lines,
        resumes: Expr,
        prefetch: Callable[[Expr], None] = lambda _: None,
    ) -> None:
        """A strip by a panel. `prefetch` hears how far the work is, as a place in a row."""
        kernel = self._kernel
        for turn, pair in enumerate(self._pairs):
            with kernel.when(resumes):
                self._move_sums("load_tile", sums, pair)
            with kernel.otherwise():
                for half in self._halves():
                    for side in range(len(pair)):
                        kernel.call("zero_tile", integer(2 * half + side))
            for left, panel, length in stretches():
                right, whole = panel.moved(0, pair[0] * LINE_BYTES), length & -LINE_BYTES
                with kernel.loop(0, whole, LINE_BYTES, is_short=True) as at:
                    self._step(left.moved(0, at), right.moved(at >> 2), len(pair))
                    prefetch((turn * length + at) >> len(self._pairs) - 1)
                with kernel.when(whole < length):
                    rest = Stretch(left.moved(0, whole), right.moved(whole >> 2), length - whole)
                    self._pad(rest, len(pair))
                    self._step(self._left_tail, self._right_tail, len(pair))
            self._move_sums("store_tile", sums, pair)

    def _halves(self) -> Iterator[int]:
        yield 0
        with self._kernel.when(self._rows > LINES):
            yield 1

    def _move_sums(self, instruction: str, sums: Lines, pair: range) -> None:
        for half in self._halves():
            for side, number in enumerate(pair):
                place = sums.moved(self._tops[half], number * LINE_BYTES)
                self._kernel.call(instruction, integer(2 * half + side), *place)

    def _step(self, left: Lines, right: Lines, vectors: int) -> None:
        """Each load comes as late as it can, since it waits for the register's last use."""
        call = self._kernel.call
        for half in self._halves():
            call("load_tile", integer(_LEFT + half), *left.moved(self._tops[half]))
            for side in range(vectors):
                if half == 0:
                    call("stream_tile", integer(_RIGHT + side), *right.moved(0, side * LINE_BYTES))
                registers = 2 * half + side, _LEFT + half, _RIGHT + side
                call(self._instruction, *map(integer, registers))

    def _pad(self, rest: Stretch, vectors: int) -> None:
        """Both sides need zeros: what follows may be a NaN, or not be there at all."""
        kernel, span = self._kernel, Span(0, LINE_BYTES, rest.length)
        with kernel.loop(0, self._rows, never_empty=True, is_short=True) as row:
            line = load_span(kernel, self._cpu, rest.left.moved(row).start, U8, span)
            kernel.store(self._left_tail.moved(row).start, line)
        with kernel.loop(0, LINES, never_empty=True, is_short=True) as number:
            bits = (8 * greater(lesser(rest.length - 4 * number, 4), 0)).cast(U64)
            source = rest.right.moved(lesser(number, (rest.length - 1) >> 2))
            for at in range(0, vectors * LINE_BYTES, LINE_BYTES):
                words = kernel.load(advance(source.start, at), U32, LINE_BYTES // 4)
                padded = words & ((1 << bits) - 1).cast(U32)
                kernel.store(self._right_tail.moved(number, at).start, padded)
