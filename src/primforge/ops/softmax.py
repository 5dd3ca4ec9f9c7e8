"""softmax and its logarithm, along one axis."""

from __future__ import annotations

import math
from typing import Any

from primforge.core import checks
from primforge.ir.expr import where
from primforge.ir.stage import FoldMaths, Plan, Reduce, reduced
from primforge.maths import elementary
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines

Parameters = tuple[int, bool, bool]


class Softmax(Operation):
    name = "softmax"

    def parameters(self, *given: Any) -> Parameters:
        axis, log, inf_as_zero = given
        flags = checks.flag(log, "log"), checks.flag(inf_as_zero, "inf_as_zero")
        return checks.integer(axis, "axis"), *flags

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        checks.axis_of(parameters[0], len(tensors["src"].shape), "axis")
        return {"dst": tensors["src"]}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        axis, log, inf_as_zero = parameters
        builder = Builder(context, context.shape("src"))
        x = builder.arithmetic.to_real(builder.value("src"))
        largest, total = reduced(0, builder.real), reduced(1, builder.real)
        shift, divisor = largest, total
        if inf_as_zero:
            shift, divisor = where(largest == -math.inf, 0, largest), where(total == 0, 1, total)
        # A NaN reaches the whole row through the sum, so the maximum may ignore it.
        weight = elementary.exp_nonpositive(x - shift)
        value = x - shift - elementary.log(divisor) if log else weight * (1 / divisor)
        maths = FoldMaths(
            passes=((Reduce("max_of_numbers", x, largest),), (Reduce("sum", weight, total),)),
            writes=(builder.finish(value),),
            costly=None if log else weight,
        )
        return Plan((builder.fold(self.name, maths, [axis % len(builder.shape)]),), {})
