"""What a driver makes of a problem: a primitive, its reference and its tensors, all as recipes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import primforge as pf
from primforge.bench import fills
from primforge.bench.filters import Filters
from primforge.bench.reference import Expected
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax.attributes import PostOp
from primforge.bench.syntax.values import Shape


class Meaningless(pf.InvalidArgument):
    """A combination of options, as lists with commas make them, that is skipped."""


class Encoding(NamedTuple):
    name: str
    sparsity: float


class Grouping(NamedTuple):
    axis: int
    ends: tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: str
    tag: str = "abx"
    strides: Shape | None = None
    """If they are given, the tag does not count."""
    fill: fills.Fill = fills.SMALL
    run_time_axes: int = 0
    """A bit for each size that the primitive is not told in advance."""
    encoding: Encoding | None = None
    on_host: bool = False
    grouping: Grouping | None = None
    is_packed: bool = False
    """Like a grouped one, it is filled as a dense tensor, and takes its form only for the call."""

    @property
    def is_open(self) -> bool:
        """Whether the primitive chooses the layout."""
        return self.tag in ("any", "undef") and self.strides is None

    @property
    def layout(self) -> pf.Desc | str:
        """As `layout=` takes it."""
        return self.desc() if self.strides else "any" if self.is_open else self.tag

    @property
    def count(self) -> int:
        """How many values are stored."""
        size = math.prod(self.shape)
        if self.encoding is None:
            return size
        return min(size, max(1, round(size * (1 - self.encoding.sparsity))))

    @property
    def index_dtype(self) -> str:
        return "s64" if max(*self.shape, self.count) >= 2**31 else "s32"

    def desc(self, *, at_creation: bool = False) -> pf.Desc:
        hidden = self.run_time_axes if at_creation else 0
        shape = [None if hidden >> axis & 1 else size for axis, size in enumerate(self.shape)]
        if self.encoding is not None:
            describe = pf.Desc.csr if self.encoding.name == "csr" else pf.Desc.coo
            return describe(shape, self.dtype, None if hidden else self.count, self.index_dtype)
        if at_creation and self.is_packed:
            return pf.Desc.packed(self.shape, self.dtype)
        if at_creation and self.grouping:
            return pf.Desc.grouped(shape, self.dtype, len(self.grouping.ends), self.grouping.axis)
        if self.strides is not None:
            return pf.Desc(shape, self.dtype, strides=self.strides)
        return pf.Desc(shape, self.dtype, "any" if self.is_open else self.tag)

    def encoded(self, dense: pf.Tensor) -> pf.Tensor:
        """In the form that the primitive was made for. Ends lie beside their values."""
        if self.is_packed:
            packed: pf.Tensor = pf.reorder(dense, layout=self.desc(at_creation=True))
            return packed
        if self.grouping is None:
            return dense
        ends = pf.asarray(np.array(self.grouping.ends), dense.engine)
        return pf.Tensor(self.desc(at_creation=True), (dense, ends))


@dataclass(frozen=True)
class Backward:
    """What a case has more, to be run in a backward direction."""

    primitive: Callable[..., Any]
    reference: Callable[..., Mapping[str, Expected]]
    reuses: tuple[str, ...] = ()
    """The fields of `saved` that it is given, as far as the case has them."""
    needs_source: bool = True
    """Whether it does so even with the forward pass's result."""
    unread: tuple[str, ...] = ()
    """The inputs of which only the shape counts."""
    fill: fills.Fill = fills.FACTORS
    """Of the result's gradient."""
    operations: int = 0


@dataclass(frozen=True)
class Case:
    """The attributes are not in it: they are added in one way for every driver."""

    primitive: Callable[..., Any]
    reference: Callable[..., Expected]
    """It takes the same keywords as `primitive`."""
    inputs: Mapping[str, Operand]
    """By their names in a call. If the first is `src0`, they are passed as the list `srcs`."""
    dst: Operand
    parameters: Mapping[str, Any] = field(default_factory=dict)
    operations: int = 0
    masks: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """Where a named mask differs from the usual: by the tensor or kind of post-op, and the name."""
    scales_result: bool = False
    """oneDNN applies the source's scale after the operation."""
    saved: Mapping[str, Operand] = field(default_factory=dict)
    """Further results, which `save=True` returns."""
    saved_reference: Callable[[Mapping[str, Array]], Mapping[str, Expected]] = lambda inputs: {}
    leeway: Callable[[Any], Mapping[str, Any]] = lambda primitive: {}
    """More keywords for the reference, where the docs say that a kernel rounds more."""
    reference_elements: int | None = None
    """How many of the inputs' elements the reference widens at once, if not all."""
    lone_operand: Shape | None = None
    """The shape of a binary post-op's operand whose mask is 0, if that is not one element."""
    filters: Filters | None = None
    """A convolution's weights as oneDNN has them, to which their masks and groups refer."""
    post_ops: tuple[PostOp, ...] = ()
    """Those that the driver's own options stand for. They come before the others."""
    transposed: tuple[str, ...] = ()
    """The inputs whose last two axes oneDNN has the other way round, as do masks and groups."""
    backward: Backward | None = None


def masked(shape: Shape, bits: int) -> Shape:
    """The shape that varies along the axes whose bits are set."""
    return tuple(size if bits >> axis & 1 else 1 for axis, size in enumerate(shape))


def transposed(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def widened(shapes: Sequence[Shape]) -> list[Shape]:
    """All of one rank. Unlike NumPy, benchdnn adds the missing axes at the end."""
    rank = max(map(len, shapes))
    return [shape + (1,) * (rank - len(shape)) for shape in shapes]


def broadcast(*shapes: Shape) -> Shape:
    """Of shapes of one rank. The primitive refuses those that do not go together."""
    return tuple(0 if 0 in sizes else max(sizes) for sizes in zip(*shapes, strict=True))
