"""What the attention kernels have in common: a group takes some rows and columns of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from primforge.core.dtypes import BF16, BOOLEAN, F16, F32, DType
from primforge.ir.attention import COLUMN, DEPTH, HEAD, KEY, PART, QUERY, Attention, AttentionMaths
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, lesser, lift, where
from primforge.ir.kernel import GroupKernel, broadcast
from primforge.ir.launch import Declined, Launch
from primforge.ir.stage import operand_names
from primforge.schedule import attention as shared
from primforge.schedule.blocks import ceiling
from primforge.schedule.gpu.frame import Frame, Setting, group_kernel, unflatten
from primforge.schedule.gpu.operands import Lanes, Operands, Vectors
from primforge.schedule.gpu.products import OPERATIONS_PER_NANOSECOND
from primforge.schedule.operands import Position, moved
from primforge.schedule.patterns import Pattern

PIECE = 8
"""So many f16 or bf16 make one access."""
VAST = 1 << 16
"""Up to here, scaling a score by log2(e) loses no more than rounding its weight does."""


class Tiling(NamedTuple):
    """Of the result."""

    threads: int
    rows: int
    columns: int


class GroupRecipe(NamedTuple):
    maths: AttentionMaths
    patterns: tuple[Pattern, ...]
    long: bool
    tiling: Tiling
    is_split: bool


class Method(NamedTuple):
    """A kernel, whatever the parts into which the keys are then split."""

    name: str
    generate: Callable[[tuple[GroupRecipe, Any], GpuCapabilities], GroupKernel]
    recipe: Hashable
    tiling: Tiling
    enough_groups: int = 0
    """With fewer than these, the keys are split."""
    fewest_keys: int = 1
    """Of a part."""


def multiply_adds(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:PART]) * shape[QUERY] * shape[KEY] * (shape[DEPTH] + shape[COLUMN])


class Halves(NamedTuple):
    """What tensor cores can multiply as it is stored."""

    names: tuple[str, ...]
    """Of the query, the key and the value."""
    dtype: DType
    scale: Expr


def halves_of(stage: Attention, result: DType | None = None) -> Halves | Declined:
    """Tensor cores also need the weights in that type, so a result must not show more digits."""
    maths, scale = stage.maths, stage.maths.query.arguments[1]
    inputs = maths.query.arguments[0], maths.key, maths.value
    names = tuple(each.attribute for each in inputs if each.operation == "operand")
    dtype, *others = {stage.accesses[name].dtype for name in names} or {F32}
    if len(names) < len(inputs) or others or dtype not in (F16, BF16) or scale.dtype is not F32:
        return Declined("the query, the key and the value are not all plain f16, or all bf16")
    result = result or stage.accesses[maths.writes[0].name].dtype
    if result is not dtype and result.bits > 8:
        return Declined("the result's type would show that the weights are rounded")
    if maths.factor is not None:
        return Declined("there is dropout")
    if not 1 / VAST < stage.scalars[scale.attribute] < VAST:
        return Declined("the scale is not a usual one")
    if any(stage.shape[axis] % PIECE or not stage.shape[axis] for axis in (DEPTH, COLUMN)):
        return Declined(f"the features are not a multiple of {PIECE}")
    return Halves(names, dtype, scale)


class Grid:
    """The groups of a launch. With few queries, heads that share their keys share a tile."""

    def __init__(self, stage: Attention, setting: Setting, read: Sequence[Expr] = ()) -> None:
        """`read` is what the kernel needs besides the stage's maths."""
        names, loops, offsets = shared.loops_of(stage, read)
        self.stage = stage
        self.frame = Frame(stage.accesses, names, loops, offsets, stage.scalars, setting)
        self.frame.widen_reach()

    def vectors(self, value: Expr, axis: int, most: int) -> Vectors:
        return self.frame.vectors(axis, operand_names(value), most)

    def _sharing(self, tiling: Tiling) -> int:
        return self.stage.sharing if self.stage.shape[QUERY] <= tiling.rows else 1

    def _rows(self, tiling: Tiling) -> list[int]:
        return [self._sharing(tiling), self.stage.shape[QUERY]]

    def extents(self, tiling: Tiling) -> list[int]:
        shape, sharing = self.stage.shape, self._sharing(tiling)
        rows, columns = math.prod(self._rows(tiling)), max(1, shape[COLUMN])
        blocks = ceiling(rows, tiling.rows), ceiling(columns, tiling.columns)
        return [shape[0], shape[HEAD] // sharing, shape[PART], *blocks]

    def launch(self, method: Method) -> Launch:
        tiling = method.tiling
        frame, shape, sharing = self.frame, self.stage.shape, self._sharing(tiling)
        extents = self.extents(tiling)
        groups, rows = frame.count("tiles", extents), frame.count("rows", self._rows(tiling))
        frame.arguments |= {"sharing": sharing, "last_block": (extents[3] - 1) * tiling.rows}
        long = frame.is_long(groups, rows + shape[QUERY] + shape[KEY])
        group = GroupRecipe(self.stage.maths, frame.patterns, long, tiling, shape[PART] > 1)
        detail, time = f"tiles of {tiling.rows} rows, {shape[PART]} parts of the keys", 0.0
        if self.stage.maths.earlier is None:
            time = self.nanoseconds()
        else:
            detail += ", where in doubt"
        recipe = group, method.recipe
        return Launch(method.name, detail, method.generate, recipe, frame.arguments, groups, time)

    def nanoseconds(self) -> float:
        operations = 2 * multiply_adds(self.stage.shape)
        return operations / OPERATIONS_PER_NANOSECOND + self.frame.nanoseconds()


class KeyGrid(Grid):
    """The rows are keys, and a group serves all the heads that share them."""

    def _sharing(self, tiling: Tiling) -> int:
        return self.stage.sharing

    def _rows(self, tiling: Tiling) -> list[int]:
        return [1, self.stage.shape[KEY]]


class Group:
    """The start of a kernel, in which a group finds its place."""

    def __init__(self, name: str, recipe: GroupRecipe, gpu: GpuCapabilities) -> None:
        self.maths, self.dtype, self.tiling = recipe.maths, recipe.maths.query.dtype, recipe.tiling
        self.kernel = kernel = group_kernel(name, self.tiling.threads, recipe.long)
        self.operands, zero = Operands(kernel, gpu, recipe.patterns), lift(0, kernel.index)
        batch, group, number, block, columns = unflatten(kernel, "tiles", kernel.group, 5)
        head = group * kernel.argument("sharing")
        self.corner = [batch, head, number, zero, zero, zero, columns * self.tiling.columns]
        # Under a causal mask the last queries take longest, so they go first.
        self.first_row = kernel.argument("last_block") - block * self.tiling.rows
        self.lanes = Lanes(Vectors(KEY), constant(1, BOOLEAN))
        self.own_keys = shared.Keys(self.operands, self.maths, self.corner, self.lanes)

    def extent(self, axis: int) -> Expr:
        return self.kernel.argument(("extent", axis))

    def row(self, number: Expr | int) -> tuple[Position, Expr]:
        """Where heads that share their keys also share a tile, each one's queries come together."""
        head, query = unflatten(self.kernel, "rows", self.first_row + number, 2)
        position = moved(moved(self.corner, HEAD, self.corner[HEAD] + head), QUERY, query)
        return position, self.first_row + number < self.kernel.argument("rows")

    def keys(self) -> tuple[Expr, Expr, Expr]:
        """The first that a row may see, where they stop, and the diagonal of a causal mask."""
        return self.own_keys.first, self.stop(self.tiling.rows), self.own_keys.diagonal

    def stop(self, rows: Expr | int) -> Expr:
        """Of the keys that the first few rows see."""
        last_query = lesser(self.first_row + rows, self.extent(QUERY)) - 1
        return self.kernel.let(self.own_keys.stop(last_query))

    def read(
        self, value: Expr, position: Position, valid: Expr, vectors: Vectors | None = None
    ) -> Expr:
        """Where it is not valid nothing is read, and it gives some finite number."""
        lanes = Lanes(vectors or self.lanes.vectors, valid)
        return self.operands.evaluate([value], position, lanes, {})[0]

    def query(self, number: Expr, first: Expr, vectors: Vectors) -> Expr:
        """Some features of a row's, and 0 beyond the last."""
        position, exists = self.row(number)
        valid = exists & (first < self.extent(DEPTH))
        query = self.read(self.maths.query, moved(position, DEPTH, first), valid, vectors)
        return broadcast(where(valid, query, 0), vectors.lanes)

    def features(self, value: Expr, key: Expr, stop: Expr, first: Expr, vectors: Vectors) -> Expr:
        """Some of a key's or of a value's."""
        position = moved(moved(self.corner, KEY, key), vectors.axis, first)
        valid = (key < stop) & (first < self.extent(vectors.axis))
        return broadcast(self.read(value, position, valid, vectors), vectors.lanes)

    def masked(
        self, score: Expr, row: tuple[Position, Expr], key: Expr, stop: Expr, diagonal: Expr
    ) -> Expr:
        """With its bias, or -inf if the row does not see the key."""
        (position, exists), maths = row, self.maths
        stop = lesser(stop, position[QUERY] + diagonal + 1) if maths.causal else stop
        sees = exists & (key < stop)
        if maths.bias is not None:
            score = shared.biased(score, self.read(maths.bias, moved(position, KEY, key), sees))
        return where(sees, score, -math.inf)

    def dropped(self, weight: Expr, row: tuple[Position, Expr], key: Expr) -> Expr:
        if self.maths.factor is None:
            return weight
        return weight * self.read(self.maths.factor, moved(row[0], KEY, key), row[1])

    def write_row(self, row: tuple[Position, Expr], largest: Expr, total: Expr) -> None:
        known = {self.maths.largest: largest, self.maths.total: total}
        lanes = self.lanes._replace(valid=row[1] & (self.corner[COLUMN] == 0))
        self.operands.write(self.maths.row_writes, row[0], lanes, known)

    def write(self, row: tuple[Position, Expr], place: Expr, mean: Expr) -> None:
        column = self.corner[COLUMN] + place
        lanes = self.lanes._replace(valid=row[1] & (column < self.extent(COLUMN)))
        position = moved(row[0], COLUMN, column)
        self.operands.write(self.maths.writes, position, lanes, {self.maths.mean: mean})
