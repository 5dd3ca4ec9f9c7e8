"""Post-ops as plain data, and their maths. The data is part of the format of pickled primitives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from primforge.core.dtypes import BOOLEAN, DType
from primforge.ir import expr
from primforge.ir.expr import Expr, constant, substitute, walk, where
from primforge.maths import elementary
from primforge.maths.activations import activate
from primforge.maths.arithmetic import COMPARISONS, Arithmetic
from primforge.maths.conversions import decode, encode
from primforge.maths.elementary import Scalar

Trace: TypeAlias = tuple[tuple[Any, ...], ...]
"""A custom function, as steps that name earlier steps by their place. The last is the result.

("input", n) is the value so far, or the n-th operand. ("number", x) is a constant.
("eltwise", step, algorithm, alpha, beta) is an activation. Anything else is (function, *steps).
"""


class Formula(NamedTuple):
    """Element-wise maths outside any stage. Its operands and scalars are named "0", "1", ..."""

    value: Expr
    numbers: tuple[float, ...] = ()
    """The values of its scalars."""

    def of(self, operands: Sequence[Expr], scalar: Scalar) -> Expr:
        leaves = {}
        for each in walk([self.value]):
            if each.operation == "operand":
                leaves[each] = operands[int(each.attribute)]
            elif each.operation == "scalar":
                leaves[each] = scalar(self.numbers[int(each.attribute)], each.dtype)
        return substitute(self.value, leaves)


def as_stored(value: Expr, dtype: DType) -> Expr:
    """What would be read back from a tensor of `dtype`, so that fusing changes no rounding."""
    return decode(encode(value, dtype, converts_half=False), dtype, converts_half=False)


class PostOp(NamedTuple):
    kind: Literal["eltwise", "binary", "sum", "prelu", "custom", "formula"]
    parameters: tuple[Any, ...]
    """eltwise: algorithm, alpha, beta. binary: algorithm. sum: a type or None. custom: a trace.

    formula, which only a graph makes and none pickles: a `Formula`, and its first operand's type.
    """
    suffixes: tuple[str, ...] = ()
    """Its tensors, each named `post<n>` and then one of these."""


_OF_NUMBERS: dict[str, Callable[..., Expr]] = {
    **COMPARISONS,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": elementary.power,
    "minimum": elementary.minimum,
    "maximum": elementary.maximum,
    "expm1": elementary.expm1,
    "log1p": elementary.log1p,
    "erf": elementary.erf,
    "floor": expr.floor,
}
_OF_TRUTHS: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
ARITIES = {
    **dict.fromkeys([*_OF_NUMBERS, *_OF_TRUTHS], 2),
    **dict.fromkeys(["neg", "expm1", "log1p", "erf", "floor", "not"], 1),
    "where": 3,
}
"""How many earlier steps each function of a trace takes."""


def replay(trace: Trace, inputs: Sequence[Expr], arithmetic: Arithmetic, scalar: Scalar) -> Expr:
    """A custom function of `inputs`, in floating point. Truths and numbers convert as in Python."""
    return replayed_steps(trace, inputs, arithmetic, scalar)[-1]


def replayed_steps(
    trace: Trace, inputs: Sequence[Expr], arithmetic: Arithmetic, scalar: Scalar
) -> list[Expr]:
    real, to_real = arithmetic.real, arithmetic.to_real
    values: list[Expr] = []
    for function, *arguments in trace:
        if function == "input":
            value = to_real(inputs[arguments[0]])
        elif function == "number":
            value = (constant if arguments[0] == 1 else scalar)(arguments[0], real)
        elif function == "eltwise":
            step, algorithm, alpha, beta = arguments
            value = activate(algorithm, to_real(values[step]), alpha, beta, scalar, real)
        elif function == "where":
            condition, *choices = (values[step] for step in arguments)
            value = where(condition.cast(BOOLEAN), *map(to_real, choices))
        elif function in _OF_TRUTHS:
            value = _OF_TRUTHS[function](*(values[step].cast(BOOLEAN) for step in arguments))
        else:
            value = _OF_NUMBERS[function](*(to_real(values[step]) for step in arguments))
        values.append(value)
    return values


def apply_post_op(
    step: PostOp, value: Expr, tensors: dict[str, Expr], arithmetic: Arithmetic, scalar: Scalar
) -> Expr:
    """`tensors` holds the step's by suffix. The unsuffixed one of a sum is what `out` held."""
    if step.kind == "eltwise":
        algorithm, alpha, beta = step.parameters
        value = arithmetic.to_real(value) if value.dtype.is_float else value
        return activate(algorithm, value, alpha, beta, scalar, arithmetic.real)
    if step.kind == "custom":
        return replay(step.parameters[0], [value, *tensors.values()], arithmetic, scalar)
    if step.kind == "formula":
        formula: Formula = step.parameters[0]
        dtype: DType = step.parameters[1]
        value = arithmetic._replace(result=dtype).quantize(value, None, None)
        return formula.of([as_stored(value, dtype), *tensors.values()], scalar)
    quantization = tensors.get("_scale"), tensors.get("_zero_point")
    other = arithmetic._replace(last=False).dequantize(tensors[""], *quantization)
    if step.kind == "prelu":
        positive = arithmetic.binary("gt", value, constant(0, value.dtype))
        return arithmetic.binary("select", value, arithmetic.binary("mul", value, other), positive)
    algorithm = "add" if step.kind == "sum" else step.parameters[0]
    return arithmetic.binary(algorithm, value, other, tensors.get("_condition"))
