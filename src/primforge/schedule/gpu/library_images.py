"""Images and weights as cuDNN takes them: dense, aligned, and with channels that fill a vector.

Their axes are here in the library's order, the channels second. One that lies otherwise goes
through a temporary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.dtypes import INDEX, S64, DType
from primforge.core.layout import Arrangement, Layout
from primforge.ir.launch import Address, Declined, Schedule
from primforge.ir.library_graph import Edge
from primforge.ir.stage import (
    Access,
    Fold,
    FoldMaths,
    Loaded,
    WindowProduct,
    Write,
    load,
    operand,
    operand_names,
    scalar,
)
from primforge.maths.conversions import value_type
from primforge.schedule.gpu.frame import VECTOR_BYTES, Setting
from primforge.schedule.gpu.library_graphs import GraphBuilder
from primforge.schedule.gpu.windows import multiply_adds, seen_along
from primforge.schedule.windows import Sizes, stored

_MANY_USES = 256
"""Products for each element of the source."""
_WORTH_COPYING = 1 << 26


def channels_last(rank: int) -> Arrangement:
    return Arrangement((0, *range(2, rank), 1))


def lies_as(layout: Layout, arrangement: Arrangement) -> bool:
    pairs = zip(layout.dimensions, arrangement.layout(layout.shape).dimensions, strict=True)
    return not layout.is_blocked and all(own == dense for own, dense in pairs if own.size > 1)


def corner(access: Access, shape: Sequence[int]) -> Access:
    return access._replace(layout=access.layout.subtensor(shape, [0] * len(shape)))


def copy(label: str, source: Access, result: Access) -> Fold:
    """Where the result is the larger, the rest is zeros. The source then has no blocks."""
    shape, dtype = result.layout.shape, value_type(source.dtype)
    accesses, scalars = {"source": source, "result": result}, {}
    value, valid = operand("source", dtype), None
    for axis, size in enumerate(source.layout.shape):
        if size < shape[axis]:
            counting = Layout.strided(shape, [int(each == axis) for each in range(len(shape))])
            accesses[f"index{axis}"] = Access("index", INDEX, counting)
            scalars[f"size{axis}"] = size
            inside = operand(f"index{axis}", S64) < scalar(f"size{axis}", S64)
            valid = inside if valid is None else valid & inside
    if valid is not None:
        strides = [each.stride for each in source.layout.dimensions]
        stretched = Layout.strided(shape, strides, source.layout.offset)
        accesses["source"] = source._replace(layout=stretched)
        value = load(Loaded("source"), dtype, valid, ())
    return Fold(label, shape, accesses, scalars, FoldMaths(writes=(Write("result", value),)))


def interleaved_source(
    stage: WindowProduct, setting: Setting, schedule: Schedule
) -> list[Fold | WindowProduct] | Declined:
    """Our own tiles fetch a planar image an element at a time, and once for each tap."""
    sizes, axes, names = Sizes.of(stage), stage.axes, operand_names(stage.maths.left)
    own = (0, axes.channel, *axes.source)
    source = seen_along(stored(stage, stage.maths.left), own)
    along, arrangement = source.layout.dimensions[1], channels_last(len(own))
    if abs(along.stride) <= 1 or along.blocks or source.dtype.storage_bits < 8:
        return Declined("the channels lie together")
    uses = multiply_adds(stage) // max(math.prod(source.layout.shape), 1)
    if sizes.depth % 4 or uses < _MANY_USES or multiply_adds(stage) < _WORTH_COPYING:
        return Declined("a copy of the source would cost more than it saves")
    name = schedule.temporary(source.dtype.bytes_for(math.prod(source.layout.shape)))
    moved = Access(name, source.dtype, arrangement.layout(source.layout.shape))
    view = [own.index(axis) if axis in own else None for axis in range(len(stage.shape))]
    read = moved._replace(layout=moved.layout.permute(view).spread(stage.shape))
    stage = stage._replace(accesses={**stage.accesses, names[0]: read})
    return [copy("interleave the source", source, moved), stage]


class Images:
    """The tensors of one graph, and the stages that must run before it."""

    def __init__(
        self, graph: GraphBuilder, arrangement: Arrangement, setting: Setting, schedule: Schedule
    ) -> None:
        self._graph, self._arrangement = graph, arrangement
        self._misaligned, self._first = setting.misaligned, len(schedule.temporaries)
        self.before: list[Fold] = []
        self.temporaries: dict[str, int] = {}
        """They join the schedule's only if the library takes the graph."""

    def fits(self, access: Access, shape: Sequence[int]) -> bool:
        return (
            access.layout.shape == tuple(shape)
            and lies_as(access.layout, self._arrangement)
            and access.dtype.bytes_for(access.layout.offset) % VECTOR_BYTES == 0
            and access.buffer not in self._misaligned
        )

    def temporary(self, dtype: DType, shape: Sequence[int]) -> Access:
        name = f"image{self._first + len(self.temporaries)}"
        self.temporaries[name] = dtype.bytes_for(math.prod(shape))
        return Access(name, dtype, self._arrangement.layout(shape))

    def declare(self, name: str, access: Access) -> Edge:
        """The tensor fits. A single spatial axis becomes the second of two."""
        shape = list(access.layout.shape)
        strides = [each.stride for each in self._arrangement.layout(shape).dimensions]
        if len(shape) == 3:
            strides.insert(2, strides[2] * shape[2])
            shape.insert(2, 1)
        at = Address(access.buffer, access.dtype.bytes_for(access.layout.offset))
        return self._graph.tensor(name, at, access.dtype, shape, strides)

    def read(self, name: str, access: Access, shape: Sequence[int]) -> Edge:
        """Zeros fill it out to `shape`."""
        if self.fits(access, shape):
            return self.declare(name, access)
        if access.layout.is_blocked and access.layout.shape != tuple(shape):
            plain = self.temporary(access.dtype, access.layout.shape)
            self.before.append(copy(f"unblock the {name}", access, plain))
            access = plain
        arranged = self.temporary(access.dtype, shape)
        self.before.append(copy(f"arrange the {name}", access, arranged))
        return self.declare(name, arranged)
