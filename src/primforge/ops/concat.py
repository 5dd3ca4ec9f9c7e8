"""concat: tensors joined along one axis. Each is a reorder into its part of the result."""

from __future__ import annotations

import functools
from typing import Any

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.stage import Plan
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines
from primforge.ops.sizes import Unknown, agree, known


class Concat(Operation):
    name = "concat"
    inputs = ()
    takes_list = True

    def parameters(self, *given: Any) -> tuple[int]:
        return (checks.integer(given[0], "axis"),)

    def results(self, parameters: tuple[int], tensors: Outlines) -> dict[str, Outline]:
        first, *others = names = self.main_names(tensors)
        shape = list(tensors[first].shape)
        axis = checks.axis_of(parameters[0], len(shape), "axis", "each of srcs")
        for name in others:
            other = tensors[name].shape
            if len(other) != len(shape) or not all(
                number == axis or agree(size, other[number]) for number, size in enumerate(shape)
            ):
                raise InvalidArgument(
                    f"{first} is {tensors[first].shape} and {name} is {other}: srcs must have the "
                    f"same size on every axis but axis {axis}. Check axis, or pad the smaller."
                )
            shape = list(map(known, shape, other))
        lengths = [tensors[name].shape[axis] for name in names]
        fixed = [length for length in lengths if isinstance(length, int)]
        shape[axis] = sum(fixed) if len(fixed) == len(lengths) else Unknown()
        return {"dst": tensors[first]._replace(shape=tuple(shape))}

    def plan(self, parameters: tuple[int], context: Context) -> Plan:
        stages, corner = [], [0] * len(context.shape("dst"))
        for name in self.main_names(context.tensors):
            shape = context.shape(name)
            builder = Builder(context, shape)
            part = functools.partial(Layout.subtensor, shape=shape, offsets=tuple(corner))
            stages.append(builder.map(f"concat {name}", builder.finish(builder.value(name), part)))
            corner[parameters[0]] += shape[parameters[0]]
        return Plan(tuple(stages), {})
