"""Where the parts of packed weights lie in their buffer. Pickles hold it, so it never changes.

A matrix is cut into strips of 16 columns, and a strip into cells of 4 rows. A cell has its 64
elements column by column, which is how a dot-product instruction takes them. The buffer holds:

- a u64 for each segment of 16 cells of a strip: how many values come before it;
- a u64 for each cell, with a bit for each element that is not zero;
- those elements, and then room for a whole cell, so that a vector may be loaded from any of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

CELL_COLUMNS, CELL_DEPTH = 16, 4
CELL = CELL_COLUMNS * CELL_DEPTH
SEGMENT_CELLS = 16


class Packing(NamedTuple):
    matrices: int
    depth: int
    columns: int
    capacity: int
    """How many values there is room for."""

    @staticmethod
    def of(shape: Sequence[int], capacity: int = 0) -> Packing:
        return Packing(math.prod(shape[:-2]), shape[-2], shape[-1], capacity)

    @property
    def strips(self) -> int:
        """Of one matrix."""
        return -(-self.columns // CELL_COLUMNS)

    @property
    def cells(self) -> int:
        """Of one strip."""
        return -(-self.depth // CELL_DEPTH)

    @property
    def segments(self) -> int:
        """Of one strip."""
        return -(-self.cells // SEGMENT_CELLS)

    @property
    def masks_offset(self) -> int:
        return 8 * self.matrices * self.strips * self.segments

    @property
    def values_offset(self) -> int:
        return self.masks_offset + 8 * self.matrices * self.strips * self.cells

    @property
    def nbytes(self) -> int:
        return self.values_offset + self.capacity + CELL
