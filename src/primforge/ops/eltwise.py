"""eltwise: one function of each element."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.ir.stage import Plan
from primforge.maths.activations import ACTIVATIONS
from primforge.maths.post_ops import PostOp, apply_post_op
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation

Parameters = tuple[str, float | None, float | None]

# Spelling would suggest another function for some of these: hardsigmoid for sigmoid.
_OTHER_NAMES = {"sigmoid": "logistic", "silu": "swish", "softplus": "soft_relu"}


def activation_parameters(algorithm: Any, alpha: Any, beta: Any) -> Parameters:
    if type(algorithm) is str and algorithm in _OTHER_NAMES:
        raise InvalidArgument(
            f"algorithm is {algorithm!r}: algorithms have oneDNN's names. "
            f"Pass {_OTHER_NAMES[algorithm]!r}."
        )
    entry = ACTIVATIONS[checks.choice(algorithm, "algorithm", ACTIVATIONS)]
    values = []
    for argument, given, default in (("alpha", alpha, entry.alpha), ("beta", beta, entry.beta)):
        value = None if given is None else checks.number(given, argument)
        # oneDNN's callers pass 0 for a parameter that an algorithm does not have.
        if default is None and value:
            raise InvalidArgument(
                f"{argument} is {value}, and {entry.name} takes no {argument}. Leave it out."
            )
        values.append(None if default is None else value)
    return entry.name, values[0], values[1]


class Eltwise(Operation):
    name = "eltwise"

    def parameters(self, *given: Any) -> Parameters:
        return activation_parameters(*given)

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        builder = Builder(context, context.shape("src"))
        step = PostOp("eltwise", parameters)
        value = apply_post_op(step, builder.value("src"), {}, builder.arithmetic, builder.scalar)
        return Plan((builder.map(self.name, builder.finish(value)),), {})
