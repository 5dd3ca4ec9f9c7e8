"""What `Desc.grouped` and `Desc.packed` make."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from primforge.core import checks
from primforge.core.description import Desc, Shape, describe_arranged
from primforge.core.dtypes import S32
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Arrangement
from primforge.core.packing import Packing


class EncodedDesc(Desc):
    """A tensor that takes more than a layout to describe."""

    __slots__ = ()

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Desc:
        self._refuse("subtensor")

    def reshape(self, shape: Sequence[int] | int) -> Desc:
        self._refuse("reshape")

    def permute(self, axes: Sequence[int]) -> Desc:
        self._refuse("permute")

    def _refuse(self, method: str) -> NoReturn:
        raise InvalidArgument(
            f"{method}: {self!r} has no other views, which would need other buffers. "
            "Take the view of a dense description, and describe that anew."
        )


class GroupedDesc(EncodedDesc):
    """Matrices that differ in one size, end to end. It also serves as the description of those."""

    __slots__ = ("_axis", "_groups")

    def __init__(self, shape: Sequence[int | None], dtype: object, groups: Any, axis: Any) -> None:
        super().__init__(shape, dtype)
        if len(self._shape) != 2:
            raise InvalidArgument(
                f"shape is {self._shape}: a grouped tensor has two axes, one of which counts all "
                "the groups together. Merge the others, as in (tokens, features)."
            )
        self._groups, axis = checks.integer(groups, "groups"), checks.integer(axis, "axis")
        if not 1 <= self._groups <= S32.highest:
            raise InvalidArgument(
                f"groups is {self._groups}: it must be from 1 to 2**31 - 1. Empty ones count."
            )
        self._axis = checks.axis_of(axis, 2, "axis", "shape")
        dense = describe_arranged(
            self._dtype, self._shape, Arrangement((self._axis, 1 - self._axis))
        )
        self._layout, self._arrangement = dense._layout, dense._arrangement
        self._identity = ("grouped", self._shape, self._dtype, self._groups, self._axis)

    @property
    def encoding(self) -> str:
        """Always "grouped"."""
        return "grouped"

    @property
    def groups(self) -> int:
        """How many there are, empty ones included."""
        return self._groups

    @property
    def axis(self) -> int:
        """The one that is shared out among the groups. It is the outer one in memory."""
        return self._axis

    @property
    def buffers(self) -> tuple[Desc, Desc]:
        """(values, ends)."""
        values = Desc(self._shape, self._dtype, "ba" if self._axis else "ab")
        return values, Desc((self._groups,), S32)

    @property
    def nbytes(self) -> int | None:
        """The size of the two buffers together; None with run-time sizes."""
        values = self.buffers[0].nbytes
        return None if values is None else values + S32.bytes_for(self._groups)

    def __repr__(self) -> str:
        axis = ", axis=1" * self._axis
        return f"Desc.grouped({self._shape}, {self.dtype!r}, {self._groups}{axis})"

    def __reduce__(self) -> tuple[object, ...]:
        arguments = self._shape, self.dtype, self._groups, self._axis
        return operator.methodcaller("grouped", *arguments), (Desc,)


class PackedDesc(EncodedDesc):
    """8-bit weights without their zeros, in one buffer."""

    __slots__ = ("_nnz",)

    def __init__(self, shape: Sequence[int], dtype: object, nnz: Any) -> None:
        super().__init__(shape, dtype)
        if len(self._shape) < 2 or None in self._shape:
            raise InvalidArgument(
                f"shape is {self._shape}: packed weights are (..., K, N), and every size is "
                "fixed. Describe a vector as one column."
            )
        if self._dtype.bits != 8 or self.dtype == "boolean":
            raise InvalidArgument(
                f"dtype is {self.dtype}: packed weights are numbers of 8 bits, such as s8. "
                "For another type, use Desc.csr."
            )
        self._nnz = None if nnz is None else checks.integer(nnz, "nnz")
        count = math.prod(self._layout.shape)
        if not 0 <= (self._nnz or 0) <= count:
            raise InvalidArgument(
                f"nnz is {self._nnz}: it is how many elements may differ from 0, from none to all "
                f"{count:,}. Write None to have them counted."
            )
        # Without an arrangement, whatever takes this for a dense description finds out.
        self._arrangement = None
        self._identity = ("packed", self._shape, self._dtype, self._nnz)

    @property
    def encoding(self) -> str:
        """Always "packed"."""
        return "packed"

    @property
    def nnz(self) -> int | None:
        """How many elements that are not 0 there is room for; None if that is left open."""
        return self._nnz

    @property
    def strides(self) -> Shape:
        return (None,) * len(self._shape)

    @property
    def nbytes(self) -> int | None:
        """The size of the buffer; None without an `nnz`."""
        return None if self._nnz is None else packing_of(self).nbytes

    @property
    def buffers(self) -> tuple[Desc]:
        """The only one. Its contents are primforge's own business."""
        return (Desc((self.nbytes,), self._dtype),)

    def __repr__(self) -> str:
        count = "" if self._nnz is None else f", nnz={self._nnz}"
        return f"Desc.packed({self._shape}, {self.dtype!r}{count})"

    def __reduce__(self) -> tuple[object, ...]:
        return operator.methodcaller("packed", self._shape, self.dtype, self._nnz), (Desc,)


def sizes_of(desc: PackedDesc) -> tuple[int, ...]:
    return desc._layout.shape


def packing_of(desc: PackedDesc) -> Packing:
    return Packing.of(sizes_of(desc), desc.nnz or 0)
