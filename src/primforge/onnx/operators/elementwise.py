"""Operators on single elements. Floats go to primitives, which the graph knows by name.

Integers go to raw expressions instead, because they wrap in ONNX and saturate in primitives.
"""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable

import numpy as np

from primforge.core.checks import choice
from primforge.core.dtypes import BOOLEAN, F32, F64, DType, unsigned
from primforge.core.errors import Unsupported
from primforge.ir.expr import Expr, constant, floor, where
from primforge.maths import division, elementary, trigonometry
from primforge.onnx.table import operator
from primforge.onnx.tensors import Array, dtype_of
from primforge.onnx.walk import Tensor, Walk

_ACTIVATIONS = {
    "Exp": "exp",
    "HardSwish": "hardswish",
    "Log": "log",
    "Mish": "mish",
    "Round": "round",
    "Sigmoid": "logistic",
    "Softplus": "soft_relu",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_TRIGONOMETRY = ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh")
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(trigonometry, name.lower()) for name in (*_TRIGONOMETRY, "Atanh")},
    "Abs": abs,
    "And": python.and_,
    "BitwiseAnd": python.and_,
    "BitwiseNot": python.invert,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
    "Ceil": lambda x: -floor(-x),
    "Erf": lambda x: elementary.erf(x if x.dtype.is_float else x.cast(F32)),
    "Expm1": elementary.expm1,
    "Floor": floor,
    "Log1p": elementary.log1p,
    "Neg": python.neg,
    "Not": lambda x: x == 0,
    "Or": python.or_,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Xor": python.xor,
}
_ARITHMETIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "div": division.quotient,
    "max": elementary.maximum,
    "min": elementary.minimum,
}
_COMPARISONS = {
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}


def number(value: float, dtype: DType) -> Array:
    return np.array(value, dtype.numpy)


def real_for(x: Tensor) -> DType:
    return F64 if dtype_of(x) is F64 else F32


def combine(walk: Walk, algorithm: str, left: Tensor, right: Tensor) -> Tensor:
    if dtype_of(left).is_float:
        return walk.graph.binary(left, right, algorithm)
    return walk.map(("wrapping", algorithm), _ARITHMETIC[algorithm], left, right)


@operator(*_ACTIVATIONS)
def activation(walk: Walk, x: Tensor) -> Tensor:
    return walk.graph.eltwise(x, _ACTIVATIONS[walk.node.kind])


@operator(*_FUNCTIONS)
def function(walk: Walk, *operands: Tensor) -> Tensor:
    return walk.map(walk.node.kind.lower(), _FUNCTIONS[walk.node.kind], *operands)


@operator("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum")
def arithmetic(walk: Walk, *operands: Tensor) -> Tensor:
    algorithm = "add" if walk.node.kind == "Sum" else walk.node.kind.lower()
    return functools.reduce(functools.partial(combine, walk, algorithm), operands)


@operator("Mean")
def mean(walk: Walk, *operands: Tensor) -> Tensor:
    total = functools.reduce(functools.partial(combine, walk, "add"), operands)
    return combine(walk, "div", total, number(len(operands), real_for(total)))


@operator(*_COMPARISONS)
def compare(walk: Walk, left: Tensor, right: Tensor) -> Tensor:
    name = _COMPARISONS[walk.node.kind]
    return walk.map(name, getattr(python, name), left, right, dtype=BOOLEAN)


@operator("Where")
def select(walk: Walk, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    is_whole = np.broadcast_shapes(condition.shape, x.shape, y.shape) == y.shape
    is_by_row = condition.shape[-1:] == (1,) and walk.is_constant(condition)
    if is_whole and is_by_row and not walk.known(condition).any():
        return y  # ONNX's own attention zeroes masked rows so, which would hide it from the graph.
    return walk.map("where", _select, condition, x, y, dtype=dtype_of(x))


def _select(condition: Expr, x: Expr, y: Expr) -> Expr:
    return where(condition.cast(BOOLEAN), x, y)


@operator("IsNaN")
def is_nan(walk: Walk, x: Tensor) -> Tensor:
    return walk.map("isnan", elementary.is_nan, x, dtype=BOOLEAN)


@operator("IsInf")
def is_infinite(walk: Walk, x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    def test(x: Expr) -> Expr:
        below = (x == -math.inf) & constant(detect_negative, BOOLEAN)
        return below | (x == math.inf) & constant(detect_positive, BOOLEAN)

    return walk.map(("isinf", detect_negative, detect_positive), test, x, dtype=BOOLEAN)


@operator("Mod")
def modulo(walk: Walk, left: Tensor, right: Tensor, *, fmod: int) -> Tensor:
    return walk.map(("mod", fmod), division.remainder if fmod else division.modulo, left, right)


@operator("BitShift")
def shift(walk: Walk, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    choice(direction, "direction", ("LEFT", "RIGHT"))

    def shifted(x: Expr, count: Expr) -> Expr:
        bits = x.dtype.bits
        fits, steps = count.bitcast(unsigned(bits)) < bits, count & bits - 1
        if direction == "LEFT":
            return where(fits, x << steps, 0)
        return where(fits, x >> steps, x >> bits - 1 if x.dtype.lowest else 0)

    return walk.map(("shift", direction), shifted, x, count)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. The 64th square of any integer has wrapped to 0 or 1."""
    result, square = constant(1, base.dtype), base
    for bit in range(min(base.dtype.bits, exponent.dtype.bits)):
        result, square = where(exponent >> bit & 1 != 0, result * square, result), square * square
    vanishes = ((exponent < 0) & (abs(base) != 1)) | ((exponent.cast(F32) > 64) & (base & 1 == 0))
    return where(vanishes, 0, result)


def _power(base: Expr, exponent: Expr) -> Expr:
    if not base.dtype.is_float and not exponent.dtype.is_float:
        return _integer_power(base, exponent)
    if base.dtype.is_float:
        return elementary.power(base, exponent.cast(base.dtype))
    real = elementary.power(base.cast(F64), exponent.cast(F64))
    # A whole power that came out a rounding error short must not lose a unit by truncation.
    return division.truncate(real * (1 + 2.0**-50))


@operator("Pow")
def power(walk: Walk, base: Tensor, exponent: Tensor) -> Tensor:
    is_fixed = isinstance(exponent, np.ndarray) and exponent.size == 1
    if is_fixed and dtype_of(base).is_float and exponent.ndim <= len(base.shape):
        value = float(exponent.item())
        if math.isfinite(value):
            return walk.graph.eltwise(base, "pow", 1.0, value)
    return walk.map("pow", _power, base, exponent)


@operator("Relu")
def relu(walk: Walk, x: Tensor) -> Tensor:
    return walk.graph.eltwise(x, "relu")


@operator("LeakyRelu", "Elu", "Swish")
def sloped(walk: Walk, x: Tensor, *, alpha: float) -> Tensor:
    return walk.graph.eltwise(x, walk.node.kind.lower().removeprefix("leaky"), alpha)


@operator("HardSigmoid")
def hard_sigmoid(walk: Walk, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return walk.graph.eltwise(x, "hardsigmoid", alpha, beta)


@operator("Gelu")
def gelu(walk: Walk, x: Tensor, *, approximate: str) -> Tensor:
    is_exact = choice(approximate, "approximate", ("none", "tanh")) == "none"
    return walk.graph.eltwise(x, "gelu_erf" if is_exact else "gelu_tanh")


@operator("PRelu")
def prelu(walk: Walk, x: Tensor, slope: Tensor) -> Tensor:
    return walk.map("prelu", lambda x, slope: where(x < 0, x * slope, x), x, slope)


@operator("Clip")
def clip(walk: Walk, x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    bounds = [each for each in (min, max) if each is not None]
    if dtype_of(x).is_float and all(isinstance(each, np.ndarray | float) for each in bounds):
        low = -math.inf if min is None else float(walk.known(min).item())
        high = math.inf if max is None else float(walk.known(max).item())
        if low <= high:
            return walk.graph.eltwise(x, "clip", low, high)
    for algorithm, bound in (("max", min), ("min", max)):
        if bound is not None:
            bound = number(bound, dtype_of(x)) if isinstance(bound, float) else bound
            x = combine(walk, algorithm, x, walk.reshape(bound, ()))
    return x


@operator("Dropout", limits="Not in training, unless the ratio is 0.")
def dropout(
    walk: Walk, x: Tensor, ratio: Tensor = 0.5, training_mode: Tensor = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    is_training = training_mode is not None and walk.integer(training_mode)
    if is_training and (ratio is None or walk.known(ratio).item()):
        raise Unsupported("dropping values is for training. Export the model in evaluation mode.")
    return x, walk.expand(number(1, BOOLEAN if walk.version >= 10 else dtype_of(x)), x.shape)
