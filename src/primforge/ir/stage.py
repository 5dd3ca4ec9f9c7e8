"""What to compute: stages over logical tensors, and the plan that lists them.

A stage has a box of axes, and sees each tensor through an `Access` whose layout spans that box, so
broadcasts, groups and transposes are gone before a schedule looks. Its maths holds no size, and no
number that may change between calls: it is the part of a stage that is compiled in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from primforge.core.dtypes import DType
from primforge.core.layout import Layout
from primforge.core.packing import Packing
from primforge.ir.attention import Attention, AttentionGradients
from primforge.ir.expr import Expr, node, walk

ReduceKind: TypeAlias = Literal["sum", "product", "max", "min", "max_of_numbers"]
"""`max` and `min` propagate NaN. `max_of_numbers` need not, which is cheaper."""


def operand(name: str, dtype: DType) -> Expr:
    """The element of the access `name` at the current position, decoded to `dtype`."""
    return node("operand", dtype, attribute=name)


def scalar(name: str, dtype: DType) -> Expr:
    """One of the stage's `scalars`: a kernel argument, so that a new value compiles nothing."""
    return node("scalar", dtype, attribute=name)


def reduced(number: int, dtype: DType) -> Expr:
    """The result of a reduction, for the current position along the axes that are kept."""
    return node("reduced", dtype, attribute=number)


class Loaded(NamedTuple):
    """The attribute of a `load`."""

    name: str
    pace: int = 0
    """If not 0, the last stride is 1, and its index is an operand whose elements never fall, and
    rise by at most this much from one to the next."""


def load(source: Loaded, dtype: DType, valid: Expr, terms: Iterable[tuple[Expr, Expr]]) -> Expr:
    """As `operand`, but further on by each (index, stride). Only a `Fold` may have one.

    Where `valid` is false nothing is read, and the stored bits are taken as 0. Only where it is
    true need the place lie inside the tensor.
    """
    return node("load", dtype, valid, *(each for term in terms for each in term), attribute=source)


def load_fact(name: str, fact: Literal["reach", "grain", "run"]) -> str:
    """The key in a stage's `scalars` of what is known about the terms of an access's loads.

    Their sum is no further from 0 than "reach", and a multiple of "grain". With a pace, the last
    index is less than "run", and everything below that may be read.
    """
    return f"{fact} of {name}"


@functools.lru_cache(maxsize=1024)
def loads_in(*values: Expr) -> tuple[Expr, ...]:
    return tuple(each for each in walk(values) if each.operation == "load")


@functools.lru_cache(maxsize=1024)
def operand_names(value: Expr) -> tuple[str, ...]:
    """The accesses that are read, by an `operand` or by a `load`."""
    return tuple(
        each.attribute.name if each.operation == "load" else each.attribute
        for each in walk([value])
        if each.operation in ("operand", "load")
    )


class Access(NamedTuple):
    """A buffer, as a tensor."""

    buffer: str
    dtype: DType
    layout: Layout


class Reduce(NamedTuple):
    kind: ReduceKind
    value: Expr
    result: Expr


class Write(NamedTuple):
    """Convert `value` to the type of the access `name`, and store it there."""

    name: str
    value: Expr


class FoldMaths(NamedTuple):
    """Passes over a row (the reduced axes), each of which may use the results of those before."""

    passes: tuple[tuple[Reduce, ...], ...] = ()
    writes: tuple[Write, ...] = ()
    """One for every position, after the passes."""
    row_writes: tuple[Write, ...] = ()
    """One for every row. Their operands do not vary along it."""
    costly: Expr | None = None
    """A part of the last pass that `writes` needs again, and that is worth keeping till then."""

    def values(self) -> list[Expr]:
        reductions = [reduce.value for reduces in self.passes for reduce in reduces]
        return reductions + [write.value for write in self.writes + self.row_writes]

    def loaded(self) -> set[str]:
        """The accesses whose elements are not simply those at the current position."""
        return {each.attribute.name for each in loads_in(*self.values())}


class Fold(NamedTuple):
    """A map, or a reduction over some axes."""

    label: str
    shape: tuple[int, ...]
    accesses: Mapping[str, Access]
    scalars: Mapping[str, float]
    maths: FoldMaths
    reduced_axes: tuple[int, ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether it writes nothing. A reduction of nothing still has a result."""
        ignored = self.reduced_axes if self.maths.row_writes else ()
        return any(size == 0 and axis not in ignored for axis, size in enumerate(self.shape))


class Side(NamedTuple):
    """`(stored - zero_point) * scale`, each of which is an operand."""

    stored: Expr
    zero_point: Expr | None = None
    scale: Expr | None = None


class ContractionMaths(NamedTuple):
    left: Expr
    right: Expr
    writes: tuple[Write, ...]
    """Their values use `total`."""
    sides: tuple[Side, Side] | None = None
    """`left` and `right` taken apart, for schedules that multiply what is stored."""
    may_round: bool = False
    """Whether the sides may be rounded to bf16."""
    may_use_tf32: bool = False
    """Whether they may be rounded to TF32, which holds every bf16 and every f16."""

    @property
    def total(self) -> Expr:
        return reduced(0, self.left.dtype)


class Groups(NamedTuple):
    """The shape is (groups, rows, columns, depth), and each group has only its run of one axis.

    A run starts where the one before ends. Rows that are in none are written as 0.
    """

    axis: int
    """The rows or the depth."""
    ends: str
    """The access, of s32 and without blocks. Whatever it holds, no other memory may be touched."""


class Contraction(NamedTuple):
    """A sum of products. The shape is (*batch, rows, columns, depth), and depth is summed over.

    `left` does not vary along the columns, nor `right` along the rows.
    """

    label: str
    shape: tuple[int, ...]
    accesses: Mapping[str, Access]
    scalars: Mapping[str, float]
    maths: ContractionMaths
    groups: Groups | None = None
    packing: Packing | None = None
    """The right side's buffer has this form from its offset on. Its layout is as if row-major."""

    @property
    def is_empty(self) -> bool:
        return math.prod(self.shape[:-1]) == 0

    def as_fold(self) -> Fold:
        products = Reduce("sum", self.maths.left * self.maths.right, self.maths.total)
        maths = FoldMaths(passes=((products,),), row_writes=self.maths.writes)
        return Fold(*self[:4], maths, reduced_axes=(len(self.shape) - 1,))


class SparseMaths(NamedTuple):
    """The indices are of type s32 or s64, each on its own, and were checked on the host."""

    left: Expr
    """It does not vary along the columns."""
    right: Expr
    writes: tuple[Write, ...]
    """Their values use `total`, and vary along neither the depth nor the entries."""
    first: Expr
    """Like `stop` and `row`, it varies only along the segments."""
    stop: Expr
    row: Expr
    depth: Expr
    """It varies only along the entries, as `place` does."""
    place: Expr | None

    @property
    def total(self) -> Expr:
        return reduced(0, self.left.dtype)

    def values(self) -> list[Expr]:
        indices = [self.first, self.stop, self.row, self.depth]
        indices += [] if self.place is None else [self.place]
        return [self.left, self.right, *(write.value for write in self.writes), *indices]


class SparseProduct(NamedTuple):
    """Sums of products over runs of a list of entries.

    The shape is (*columns, rows, depth, entries, segments), with at least one axis of columns.
    Only the columns and the segments are looped over; indices that are read from tensors give the
    position along the other three axes. For each c and each s:

        first, stop, row = their values at (0, 0, 0, 0, s)
        total = 0
        for e in range(first, stop):
            depth, place = their values at (0, 0, 0, e, 0); a `place` of None is e
            total += left * right, both at (c, row, depth, place, s)
        the writes, at (c, row, 0, 0, s)

    A schedule may add in any order that the shape fixes. It may rely on this:

    - Every index lies inside its axis. Segments come in the order of their entries and do not
      overlap, but may leave gaps. An empty one is written too, and must read neither side.
    - No two segments write one byte. What is written has no blocks, and 8 bits or more.
    """

    label: str
    shape: tuple[int, ...]
    accesses: Mapping[str, Access]
    scalars: Mapping[str, float]
    maths: SparseMaths
    longest: int
    """No segment has more entries than this."""

    @property
    def is_empty(self) -> bool:
        return math.prod(self.shape[:-4]) * self.shape[-1] == 0


class Window(NamedTuple):
    """Along one axis, tap j of result o reads the source at (o * stride + j * dilation - padding).

    With a `spacing`, the source's elements lie so far apart, and a tap between two reads nothing.
    """

    stride: int
    dilation: int
    padding: int
    spacing: int = 1


class WindowAxes(NamedTuple):
    """Where the axes of each tensor come in the shape of a `WindowProduct`. The batch is first."""

    source: range
    channel: int
    result: range
    column: int
    taps: range
    depth: int
    """The channels of one group."""

    @staticmethod
    def of(rank: int) -> WindowAxes:
        source, result, taps = (range(at, at + rank) for at in (1, rank + 2, 2 * rank + 3))
        return WindowAxes(source, source.stop, result, result.stop, taps, taps.stop)


class WindowProduct(NamedTuple):
    """A contraction whose left side is read through windows. Taps that miss it are left out.

    The shape is (batch, *source, channel, *result, column, *taps, depth). `left` varies along the
    batch, the source and the channel; `right` along the column, the taps and the depth; and the
    writes along the batch, the result and the column. Each column sums its own group's channels.
    """

    label: str
    shape: tuple[int, ...]
    accesses: Mapping[str, Access]
    scalars: Mapping[str, float]
    maths: ContractionMaths
    windows: tuple[Window, ...]
    groups: int
    kind: ReduceKind | Literal["mean"] = "sum"
    """Any other needs a `right` of the constant 1, and one channel to a group."""
    flipped: bool = False
    """The taps of `right` run backward."""
    may_transform: bool = False
    """Whether Winograd's rounding errors are permitted."""
    sums_pixels: bool = False
    """The gradient of the weights: `right` and the writes exchange their axes. No `spacing`."""

    @property
    def axes(self) -> WindowAxes:
        return WindowAxes.of(len(self.windows))

    @property
    def is_empty(self) -> bool:
        axes = self.axes
        own = (*axes.taps, axes.depth) if self.sums_pixels else (0, *axes.result)
        return any(self.shape[axis] == 0 for axis in (*own, axes.column))


class Moving(NamedTuple):
    """A buffer that a `Loop` sees further on at each turn."""

    buffer: str
    pace: int
    """In bytes. It may be negative."""


class Loop(NamedTuple):
    """Stages that run again and again, and are scheduled once."""

    label: str
    turns: int
    stages: tuple[Fold | Contraction, ...]
    moving: Mapping[str, Moving]
    """By the name that the stages' accesses have for a buffer. Theirs are of the first turn."""

    @property
    def is_empty(self) -> bool:
        return self.turns == 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.turns,)

    @property
    def accesses(self) -> Mapping[str, Access]:
        return {
            f"{name} of stage {number}": access
            for number, stage in enumerate(self.stages)
            for name, access in stage.accesses.items()
        }


Stage: TypeAlias = (
    Fold | Contraction | SparseProduct | WindowProduct | Attention | AttentionGradients | Loop
)


class Plan(NamedTuple):
    """Stages that run in order."""

    stages: tuple[Stage, ...]
    temporaries: Mapping[str, int]
    """The bytes of each buffer that lives only during the call."""


class Packable(NamedTuple):
    """A tensor is the right side of a contraction, so a schedule may choose its layout."""

    columns: int
    depth: tuple[int, ...]
    """The axes that are summed over, outermost first."""
    accumulator: DType
    source: DType
    """What the left side is stored as."""
    run: int = 0
    """How many steps of the depth share their scales and zero points; 0 if all do."""
    groups: int = 0
    """Of a `WindowProduct`, whose depth is its taps and then its channels; otherwise 0."""
