"""binary: one function of each pair of elements, with both sides broadcast."""

from __future__ import annotations

from typing import Any

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.ir.stage import Plan
from primforge.maths.arithmetic import BINARY_ALGORITHMS
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines, row_major
from primforge.ops.sizes import Shape, broadcast


def check_condition(algorithm: str, has_condition: bool) -> None:
    if algorithm == "select" and not has_condition:
        raise InvalidArgument("condition is missing: select needs one. Pass condition=mask.")
    if algorithm != "select" and has_condition:
        raise InvalidArgument(
            f"condition is given and algorithm is {algorithm!r}: only 'select' takes a condition. "
            "Leave it out, or add a select as a post-op."
        )


def broadcast_outline(shape: Shape, sources: list[Outline]) -> Outline:
    """The first source's type, and the layout of the first that has all the axes."""
    whole = [each for each in sources if len(each.shape) == len(shape)]
    arrangement = whole[0].arrangement if whole else row_major(len(shape))
    return Outline(shape, sources[0].dtype, arrangement)


class Binary(Operation):
    name = "binary"
    inputs = ("src", "src1", "condition")
    main = ("src", "src1")
    keyword_only = ("condition",)

    def parameters(self, *given: Any) -> tuple[str]:
        return (checks.choice(given[0], "algorithm", BINARY_ALGORITHMS),)

    def results(self, parameters: tuple[str], tensors: Outlines) -> dict[str, Outline]:
        check_condition(parameters[0], "condition" in tensors)
        names = [name for name in self.inputs if name in tensors]
        shape = broadcast([(name, tensors[name].shape) for name in names])
        return {"dst": broadcast_outline(shape, [tensors[name] for name in names])}

    def plan(self, parameters: tuple[str], context: Context) -> Plan:
        builder = Builder(context, context.shape("dst"))
        sides = builder.value("src"), builder.value("src1")
        value = builder.closing().binary(parameters[0], *sides, builder.optional("condition"))
        return Plan((builder.map(self.name, builder.finish(value)),), {})
