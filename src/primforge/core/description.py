"""`Desc`: the shape, element type and layout of a tensor, without its memory.

A run-time size is held as a number so large that no real stride reaches it. One `Layout` then
serves fixed and run-time sizes alike, and a stride that depends on such a size shows by its size.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from primforge.core.dtypes import DType, packed, parse_dtype
from primforge.core.errors import InvalidArgument, Unsupported, unpickling
from primforge.core.foreign import is_text, plain_text, shown
from primforge.core.layout import MAX_RANK, Arrangement, Dimension, Layout
from primforge.core.stored_layouts import stored_arrangement, stored_layout
from primforge.core.tags import format_tag, nearest_arrangement, parse_tag

if TYPE_CHECKING:
    from primforge.core.encoded_descriptions import GroupedDesc, PackedDesc
    from primforge.core.sparse_description import SparseDesc

Shape = tuple[int | None, ...]

_LIMIT = 1 << 63
_RUN_TIME = 1 << 128
_PICKLE_VERSION = 1
_FORMS = ("any", "arranged", "strided", "placed")

# Arrays belong to a higher layer, which puts here its function that describes them.
ARRAY_DESCRIBERS: list[Callable[[object], Desc]] = []


class Desc:
    """The shape, element type and layout of a tensor. Immutable and hashable.

    `shape` is in logical order, and None in it is a size given at run time. `layout` is None
    (row-major), "any" (a primitive chooses) or a oneDNN tag; `strides`, in elements and of any
    sign, may stand in its place. Descriptions that put the same elements, and the same padding,
    at the same places are equal.
    """

    __module__ = "primforge"
    __slots__ = ("_arrangement", "_dtype", "_identity", "_is_any", "_layout", "_shape")

    _arrangement: Arrangement | None
    _dtype: DType
    _identity: tuple[object, ...] | None
    _is_any: bool
    _layout: Layout
    _shape: Shape

    def __init__(
        self,
        shape: Sequence[int | None] | int,
        dtype: object,
        layout: str | None = None,
        *,
        strides: Sequence[int] | None = None,
    ) -> None:
        sizes = _integers(shape, "shape", allow_none=True)
        if any(size is not None and size < 0 for size in sizes):
            raise InvalidArgument(
                f"shape is {sizes}: sizes are 0 or more. Write None for one given at run time."
            )
        element = parse_dtype(dtype)
        wants_any = is_text(layout) and plain_text(layout) == "any"
        if strides is None:
            if layout is None or wants_any:
                arrangement = Arrangement(tuple(range(len(sizes))))
            else:
                arrangement = parse_tag(layout, len(sizes))
            _fill(self, element, sizes, arrangement.layout(_stand_ins(sizes)), arrangement)
            self._is_any = wants_any
        elif layout is not None:
            raise InvalidArgument(
                f"layout is {shown(layout)} and strides is {shown(strides)}: each says where the "
                "elements lie, so give only one."
            )
        else:
            steps = _integers(strides, "strides", len(sizes))
            _fill(self, element, sizes, anchored(Layout.strided(_stand_ins(sizes), steps)))
        _check_addressable(self)

    @staticmethod
    def of(array: object) -> Desc:
        """The description of any array that primforge accepts, strides included."""
        return array if isinstance(array, Desc) else ARRAY_DESCRIBERS[0](array)

    @staticmethod
    def csr(
        shape: Sequence[int | None],
        dtype: object,
        nnz: int | None = None,
        index_dtype: object = "s32",
    ) -> SparseDesc:
        """A sparse matrix of `nnz` entries, row by row: (values, indices, pointers)."""
        from primforge.core.sparse_description import SparseDesc  # That module imports this one.

        return SparseDesc("csr", shape, dtype, nnz, index_dtype)

    @staticmethod
    def coo(
        shape: Sequence[int | None],
        dtype: object,
        nnz: int | None = None,
        index_dtype: object = "s32",
    ) -> SparseDesc:
        """A sparse matrix of `nnz` entries in any order: (values, rows, columns)."""
        from primforge.core.sparse_description import SparseDesc  # That module imports this one.

        return SparseDesc("coo", shape, dtype, nnz, index_dtype)

    @staticmethod
    def packed(shape: Sequence[int], dtype: object, nnz: int | None = None) -> PackedDesc:
        """8-bit weights (..., K, N) without their zeros, with room for `nnz` other values."""
        from primforge.core.encoded_descriptions import PackedDesc  # That module imports this one.

        return PackedDesc(shape, dtype, nnz)

    @staticmethod
    def grouped(
        shape: Sequence[int | None], dtype: object, groups: int, axis: int = 0
    ) -> GroupedDesc:
        """A matrix whose `axis` is shared out among `groups` at run time: (values, ends)."""
        from primforge.core.encoded_descriptions import GroupedDesc  # That module imports this one.

        return GroupedDesc(shape, dtype, groups, axis)

    @property
    def shape(self) -> Shape:
        """The sizes in logical order, with None for one given at run time."""
        return self._shape

    @property
    def dtype(self) -> str:
        """The name of the element type, such as "f32"."""
        return self._dtype.name

    @property
    def strides(self) -> Shape:
        """Each axis's stride in elements (between blocks, if it has any); None if not yet known."""
        return tuple(
            None if self._is_any or each.stride >= _LIMIT else each.stride
            for each in self._layout.dimensions
        )

    @property
    def nbytes(self) -> int | None:
        """The size of a buffer that holds the tensor; None with run-time sizes or "any"."""
        if self._is_any or None in self._shape:
            return None
        return self._dtype.bytes_for(self._layout.span()[1])

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Desc:
        """The box of this shape that starts at `offsets`, to be laid over the parent's buffer."""
        whole = _settled_shape(self, "subtensor")
        sizes = _integers(shape, "shape", len(whole))
        firsts = _integers(offsets, "offsets", len(whole))
        for axis, (size, first, limit) in enumerate(zip(sizes, firsts, whole, strict=True)):
            if size < 0 or first < 0 or first + size > limit:
                raise InvalidArgument(
                    f"subtensor: shape {sizes} at offsets {firsts} does not lie inside {whole}. "
                    f"On axis {axis}, both must be 0 or more and add up to at most {limit}."
                )
        return describe(self._dtype, self._layout.subtensor(sizes, firsts))

    def reshape(self, shape: Sequence[int] | int) -> Desc:
        """The same memory under another shape, counted in row-major order. One size may be -1."""
        count = math.prod(_settled_shape(self, "reshape"))
        given = sizes = _integers(shape, "shape")
        if given.count(-1) == 1 and (rest := -math.prod(given)) > 0:
            sizes = tuple([count // rest if size == -1 else size for size in given])
        if min(sizes, default=0) < 0 or math.prod(sizes) != count:
            raise InvalidArgument(
                f"reshape: shape is {given}, and {self._shape} has {count} elements: the sizes "
                "must multiply to that. One may be -1, if the others determine it."
            )
        if count == 0:
            return Desc(sizes, self._dtype)
        layout = _reshaped(simplified(self._layout), sizes)
        # Blocks could flatten even a transpose, but no array library could view the result.
        if layout is None or (layout.is_blocked and not self._layout.is_blocked):
            raise InvalidArgument(
                f"reshape: shape is {given}, which {self!r} cannot take without moving "
                "elements. Reorder the tensor to row-major first."
            )
        return describe(self._dtype, layout)

    def permute(self, axes: Sequence[int]) -> Desc:
        """The same memory with axis i of the result being `axes[i]`, as in `numpy.transpose`.

        oneDNN's `permute_axes` takes the inverse permutation.
        """
        rank = len(self._shape)
        given = _integers(axes, "axes", rank)
        order = [axis + rank if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(rank)):
            raise InvalidArgument(
                f"permute: axes is {given}: it must name each axis from 0 to {rank - 1} once."
            )
        shape = tuple([self._shape[axis] for axis in order])
        if self._is_any:
            return Desc(shape, self._dtype, "any")
        if self._arrangement is None:
            return _fill(object.__new__(Desc), self._dtype, shape, self._layout.permute(order))
        outer = tuple([order.index(axis) for axis in self._arrangement.order])
        blocks = tuple([(order.index(axis), extent) for axis, extent in self._arrangement.blocks])
        return describe_arranged(self._dtype, shape, Arrangement(outer, blocks))

    def __eq__(self, other: object) -> bool:
        return _identity(self) == _identity(other) if isinstance(other, Desc) else NotImplemented

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __repr__(self) -> str:
        head, arrangement = f"Desc({self._shape}, {self.dtype!r}", arrangement_of(self)
        if self._is_any:
            return f"{head}, 'any')"
        if self == describe_arranged(self._dtype, self._shape, arrangement):
            is_row_major = arrangement == Arrangement(tuple(range(len(self._shape))))
            return f"{head})" if is_row_major else f"{head}, {format_tag(arrangement)!r})"
        layout = self._layout
        if not layout.is_blocked and layout.span()[0] == 0:
            return f"{head}, strides={self.strides})"
        # No call of the constructor gives these, so the text does not pretend to be one.
        blocks = f" in blocks of {format_tag(arrangement)!r}" if layout.is_blocked else ""
        first = layout.offset + sum(each.offset_of(0) for each in layout.dimensions)
        return f"<{head}, strides={self.strides}){blocks} from element {first}>"

    def __getstate__(self) -> tuple[object, ...]:
        head = (_PICKLE_VERSION, self.dtype, self._shape)
        if self._is_any:
            return (*head, "any")
        if self._arrangement is not None:
            return (*head, "arranged", self._arrangement.order, self._arrangement.blocks)
        dimensions = self._layout.dimensions
        if None in self._shape:
            return (*head, "strided", self.strides)
        axes = tuple([(each.stride, each.blocks, each.start, each.padding) for each in dimensions])
        return (*head, "placed", axes, self._layout.offset)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        with unpickling("Desc"):
            if state[0] != _PICKLE_VERSION or state[3] not in _FORMS:
                raise Unsupported("This Desc was pickled by a later primforge. Upgrade to open it.")
            _, name, shape, form, *rest = state
            strides = tuple(rest[0]) if form == "strided" else None
            Desc.__init__(self, shape, name, "any" if form == "any" else None, strides=strides)
            dtype, shape = self._dtype, self._shape
            if form == "arranged":
                arrangement = stored_arrangement(len(shape), *rest)
                _fill(self, dtype, shape, arrangement.layout(_stand_ins(shape)), arrangement)
                _check_addressable(self)
            elif form == "placed":
                _fill(self, dtype, shape, stored_layout(shape, dtype, *rest))


def element_type(desc: Desc) -> DType:
    """The type's row. A description's 4-bit elements always lie two to a byte."""
    return desc._dtype


def is_any(desc: Desc) -> bool:
    return desc._is_any


def layout_of(desc: Desc, shape: Sequence[int] | None = None) -> Layout:
    """Where the elements lie. `shape` supplies the run-time sizes; "any" gives row-major."""
    _check_dense(desc)
    if None not in desc._shape:
        return desc._layout
    assert shape is not None, "a description with run-time sizes has no layout without them"
    if desc._arrangement is not None:
        return desc._arrangement.layout(shape)
    return anchored(Layout.strided(shape, [each.stride for each in desc._layout.dimensions]))


def arrangement_of(desc: Desc) -> Arrangement:
    """The order and blocks: the tag's, or else those of the nearest dense layout."""
    _check_dense(desc)
    return desc._arrangement or nearest_arrangement(desc._layout)


def not_for_packed(desc: Desc) -> Unsupported:
    return Unsupported(
        f"{desc!r} is packed, and only the weights of matmul and either end of the function "
        "reorder may be. Use pf.reorder(tensor), which is dense."
    )


def _check_dense(desc: Desc) -> None:
    if desc._arrangement is None and hasattr(desc, "encoding"):
        if desc.encoding == "packed":
            raise not_for_packed(desc)
        raise Unsupported(
            f"{desc!r} is sparse, and only one of src and weights in Matmul or InnerProduct may "
            f"be. Describe a dense tensor: Desc({desc.shape}, {desc.dtype!r})."
        )


def describe(dtype: DType, layout: Layout) -> Desc:
    """A description, unchecked. A layout that reaches below offset 0 is moved up to it."""
    return _fill(object.__new__(Desc), dtype, layout.shape, anchored(layout))


def describe_arranged(dtype: DType, shape: Shape, arrangement: Arrangement) -> Desc:
    """A dense description, unchecked."""
    layout = arrangement.layout(_stand_ins(shape))
    return _fill(object.__new__(Desc), dtype, shape, layout, arrangement)


def anchored(layout: Layout) -> Layout:
    """The layout, moved up if need be so that no element lies before the start of a buffer."""
    if layout.offset >= 0 and all(each.stride >= 0 for each in layout.dimensions):
        return layout
    return Layout(layout.dimensions, layout.offset - min(0, layout.span()[0]))


def simplified(layout: Layout) -> Layout:
    """The same places with the fewest blocks, and with stride 0 on axes of one element."""
    dimensions, offset = [], layout.offset
    for size, stride, blocks, start, padding in layout.dimensions:
        # From the inside out, a factor that carries on where the one before ends joins it.
        kept: list[tuple[int, int]] = []
        inner, step, last = 1, 0, start + size + padding - 1
        for extent, factor_stride in [*reversed(blocks), (last + 1, stride)]:
            if start // inner == last // inner:
                offset += start // inner % extent * factor_stride
            elif kept and factor_stride == kept[0][0] * step:
                kept[0] = (kept[0][0] * extent, step)
            else:
                kept.insert(0, (extent, step := factor_stride))
            inner *= extent
        start %= math.prod([extent for extent, _ in kept])
        outer, start = divmod(start, math.prod([extent for extent, _ in kept[1:]]))
        offset += outer * step
        dimensions.append(Dimension(size, step, tuple(kept[1:]), start, padding))
    return Layout(tuple(dimensions), offset)


def _reshaped(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """Deal the old axes' factors out to the new axes, innermost first; None if they do not fit."""
    old, new = list(layout.dimensions), []
    rest = Dimension(1, 0)  # What is left of the old axes taken so far, merged into one.
    for size in reversed(shape):
        if size == rest.size == 1 and old and old[-1].size == 1:
            rest = old.pop()
        while rest.size % size:
            outer = old.pop()
            count, ragged = divmod(rest.size, rest.block_size)
            if rest.size == 1 or outer.size == 1:
                rest = outer if rest.size == 1 else rest
            elif ragged or rest.start or rest.padding:
                return None
            else:
                total, start, padding = (rest.size * n for n in (outer.size, *outer[3:]))
                blocks = (*outer.blocks, (count, rest.stride), *rest.blocks)
                merged = Dimension(total, outer.stride, blocks, start, padding)
                rest = simplified(Layout((merged,))).dimensions[0]
        pair = (Dimension(1, 0), rest) if size == rest.size else _split(rest, size)
        if pair is None:
            return None
        rest = pair[0]
        new.append(pair[1])
    return Layout(tuple(reversed(new)), layout.offset)


def _split(whole: Dimension, size: int) -> tuple[Dimension, Dimension] | None:
    """An outer axis and an inner one of this size, which together count like `whole`."""
    stride, blocks, taken, needed = whole.stride, list(whole.blocks), [], size
    while needed > 1:
        extent, step = blocks.pop() if blocks else (0, stride)
        part = math.gcd(extent, needed)
        if part not in (extent, needed) or whole.start % size or whole.padding % size:
            return None
        if extent == 0:
            stride *= part
        elif extent > part:
            blocks.append((extent // part, step * part))
        taken.append((part, step))
        needed //= part
    inner = Dimension(size, taken.pop()[1] if taken else 0, tuple(reversed(taken)))
    count, start, padding = (n // size for n in (whole.size, *whole[3:]))
    return Dimension(count, stride, tuple(blocks), start, padding), inner


def _fill(
    desc: Desc, dtype: DType, shape: Shape, layout: Layout, arrangement: Arrangement | None = None
) -> Desc:
    desc._dtype, desc._shape, desc._layout = packed(dtype), shape, layout
    desc._arrangement, desc._is_any, desc._identity = arrangement, False, None
    return desc


def _identity(desc: Desc) -> tuple[object, ...]:
    if desc._identity is None:
        places = None if desc._is_any or 0 in desc._shape else simplified(desc._layout)
        desc._identity = (desc._dtype, desc._shape, desc._is_any, places)
    return desc._identity


def _stand_ins(shape: Shape) -> list[int]:
    return [_RUN_TIME if size is None else size for size in shape]


def _settled_shape(desc: Desc, method: str) -> tuple[int, ...]:
    if desc._is_any or None in desc._shape:
        raise InvalidArgument(
            f"{method}: {desc!r} does not say yet where its elements lie. Use a Desc with fixed "
            "sizes and layout, such as Desc.of(array) or the one that prim.desc(name) returns."
        )
    return desc._layout.shape


def _check_addressable(desc: Desc) -> None:
    # Empty and run-time axes count as 1: the strides of the other axes must fit all the same.
    layout = desc._layout
    least = [size or 1 for size in desc._shape]
    if desc._arrangement is not None:
        reach = desc._arrangement.layout(least).span()[1]
    else:
        steps = [abs(each.stride) for each in layout.dimensions]
        reach = max([Layout.strided(least, steps).span()[1], *steps])
    if max(math.prod(least), reach) * max(1, desc._dtype.bits // 8) >= _LIMIT:
        raise InvalidArgument(
            f"shape is {desc._shape}: in this type and layout it takes 2**63 bytes or more, "
            "which no address can reach. Use smaller sizes or strides."
        )


def _integers(
    given: Any, argument: str, count: int | None = None, allow_none: bool = False
) -> tuple[Any, ...]:
    """A sequence of integers, or one integer, as a tuple of Python's own."""
    rule = "a sequence of integers" + " or None" * allow_none
    try:
        if isinstance(given, bool | str | bytes | set | frozenset | Mapping):
            raise TypeError
        listed = given if hasattr(given, "__len__") else [operator.index(given)]
        length, values = len(listed), list(itertools.islice(listed, MAX_RANK + 1))
        if any(isinstance(value, bool) for value in values):
            raise TypeError
        integers = tuple(
            [None if value is None and allow_none else operator.index(value) for value in values]
        )
    except Exception:
        raise InvalidArgument(
            f"{argument} is {shown(given)}: it must be {rule}, like (2, 3)."
        ) from None
    if len(integers) > MAX_RANK:
        raise InvalidArgument(
            f"{argument} has {max(length, len(integers))} entries: a tensor has at most "
            f"{MAX_RANK} axes. Merge some of them."
        )
    if any(abs(value or 0) >= _LIMIT for value in integers):
        raise InvalidArgument(f"{argument} has an entry of 2**63 or more: each must be smaller.")
    if count is not None and len(integers) != count:
        raise InvalidArgument(
            f"{argument} is {integers}: it needs one entry for each of the {count} axes."
        )
    return integers
