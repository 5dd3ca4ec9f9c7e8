"""shuffle: one axis seen as (groups, size / groups), and transposed."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.core.dtypes import S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.stage import Plan
from primforge.ops.building import Builder, Context
from primforge.ops.indexing import IndexedInput
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import Unknown

Parameters = tuple[int, int]


class Shuffle(Operation):
    name = "shuffle"

    def parameters(self, *given: Any) -> Parameters:
        groups, axis = checks.integer(given[0], "groups"), checks.integer(given[1], "axis")
        if groups < 1:
            raise InvalidArgument(f"groups is {groups}: it must be 1 or more.")
        return groups, axis

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        groups, shape = parameters[0], tensors["src"].shape
        axis = checks.axis_of(parameters[1], len(shape), "axis")
        if isinstance(size := shape[axis], Unknown):
            size.suggest(4 * groups)
        elif size % groups:
            raise InvalidArgument(
                f"groups is {groups} and src is {shape}: groups must divide the size of axis "
                f"{axis}, which is {size}. Choose a divisor, or another axis."
            )
        return {"dst": tensors["src"]}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        builder = Builder(context, context.shape("src"))
        groups, axis = parameters[0], parameters[1] % len(builder.shape)
        length = builder.shape[axis] // groups

        def transposed(layout: Layout) -> Layout:
            dimensions = list(layout.dimensions)
            size, stride = dimensions[axis][:2]
            if stride and length > 1 and groups > 1:
                dimensions[axis] = Dimension(size, stride, ((groups, length * stride),))
            return Layout(tuple(dimensions), layout.offset)

        names = [name for name in context.tensors if name == "dst" or name.startswith("src")]
        layouts = [context.tensors[name].layout.spread(builder.shape) for name in names]
        if any(each.dimensions[axis].blocks for each in layouts):
            position, count = builder.position(axis), builder.scalar(groups, S64)
            index = position % count * builder.scalar(length, S64) + position // count
            value = IndexedInput(builder, "src", [axis]).at({axis: index}, last=True)
        else:
            # As a layout it is a reorder, which the transposing schedules take.
            value = builder.value("src", transposed, last=True)
        return Plan((builder.map(self.name, builder.finish(value)),), {})
