"""Every argument of a kernel travels as one word of 64 bits."""

import struct

from primforge.core.dtypes import DType
from primforge.ir.expr import constant


def word_of(value: float, dtype: DType) -> int:
    """The word whose first bytes hold `value`. Every target puts the low bytes first."""
    if not dtype.is_float:
        return int(value) - (1 << 64 if value >= 1 << 63 else 0)
    stored = struct.pack("<d" if dtype.bits == 64 else "<f4x", constant(value, dtype).attribute)
    return int.from_bytes(stored, "little", signed=True)
