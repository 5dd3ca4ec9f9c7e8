"""Operations on single elements. Floats go to primitives, which the graph knows by name.

Integers go to raw expressions instead, because they wrap in PyTorch and saturate in primitives.
"""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable
from typing import Any

from primforge.core.dtypes import BOOLEAN, F32, DType
from primforge.ir.expr import Expr, floor, sqrt, where
from primforge.maths import elementary, trigonometry
from primforge.torch.forms import require
from primforge.torch.table import Site, Value, dtype_of, is_number, operator

_ACTIVATIONS = {
    **{name: name for name in ("exp", "hardsigmoid", "hardswish", "log", "mish", "sqrt", "tanh")},
    "sigmoid": "logistic",
    "silu": "swish",
}
_OF_FLOATS: dict[str, Callable[[Expr], Expr]] = {
    "ceil": lambda x: -floor(-x),
    "cos": trigonometry.cos,
    "erf": elementary.erf,
    "expm1": elementary.expm1,
    "floor": floor,
    "log1p": elementary.log1p,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sin": trigonometry.sin,
}
_ARITHMETIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": python.add,
    "sub": python.sub,
    "mul": python.mul,
    "max": elementary.maximum,
    "min": elementary.minimum,
}
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


def _overloads(*names: str) -> list[str]:
    return [f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


def _as(site: Site, x: Any, dtype: DType) -> Value:
    return site.number(x, dtype) if is_number(x) else site.cast(x, dtype)


def _float(site: Site, x: Value) -> Value:
    require(site.result.dtype.is_float, "its result is not a float")
    return site.cast(x, site.result.dtype)


def combine(site: Site, algorithm: str, left: Any, right: Any) -> Value:
    dtype = site.result.dtype
    require(dtype is not BOOLEAN, "it is arithmetic on truth values")
    if not dtype.is_float:
        operands = [_as(site, left, dtype), _as(site, right, dtype)]
        return site.map(("wrapping", algorithm), _ARITHMETIC[algorithm], operands, dtype)
    # In PyTorch too, a single float32 number is not rounded to the 16 bits of the other side.
    sides = [
        each if getattr(each, "shape", None) == () and each.dtype == "f32" and dtype.bits < 32
        else _as(site, each, dtype)
        for each in (left, right)
    ]  # fmt: skip
    return site.graph.binary(*sides, algorithm, dtype=dtype.name)


@operator(*_overloads("add", "sub", "rsub"))
def add(site: Site, left: Any, right: Any, alpha: float) -> Value:
    if site.kind == "rsub":
        left, right = right, left
    if alpha != 1:
        right = right * alpha if is_number(right) else combine(site, "mul", right, alpha)
    return combine(site, site.kind[-3:], left, right)


@operator(*_overloads("mul", "div"), "maximum", "minimum")
def arithmetic(site: Site, left: Any, right: Any) -> Value:
    return combine(site, site.kind[:3], left, right)


@operator("clamp", "clamp.Tensor", "clamp_min", "hardtanh")
def clamp(site: Site, x: Value, low: Any, high: Any = None) -> Value:
    for algorithm, bound in (("max", low), ("min", high)):
        x = x if bound is None else combine(site, algorithm, x, bound)
    return x


@operator(*_ACTIVATIONS)
def activation(site: Site, x: Value) -> Value:
    return site.graph.eltwise(_float(site, x), _ACTIVATIONS[site.name])


@operator("relu", "leaky_relu")
def relu(site: Site, x: Value, slope: float = 0.0) -> Value:
    return site.graph.eltwise(_float(site, x), "relu", slope)


@operator("gelu")
def gelu(site: Site, x: Value, approximate: str) -> Value:
    return site.graph.eltwise(x, _GELUS[approximate])


@operator("gelu_backward")
def gelu_backward(site: Site, gradient: Value, x: Value, approximate: str) -> Value:
    return site.graph.eltwise_backward(gradient, x, _GELUS[approximate]).src


@operator("silu_backward", "mish_backward")
def activation_backward(site: Site, gradient: Value, x: Value) -> Value:
    algorithm = _ACTIVATIONS[site.name.removesuffix("_backward")]
    return site.graph.eltwise_backward(gradient, x, algorithm).src


@operator("threshold_backward")
def threshold_backward(site: Site, gradient: Value, x: Value, threshold: float) -> Value:
    operands = [_float(site, gradient), _float(site, x), site.number(threshold, site.result.dtype)]

    def above(gradient: Expr, x: Expr, threshold: Expr) -> Expr:
        return where(x <= threshold, 0, gradient)

    return site.map(site.name, above, operands, site.result.dtype)


@operator(*_OF_FLOATS)
def function(site: Site, x: Value) -> Value:
    return site.map(site.name, _OF_FLOATS[site.name], [_float(site, x)], site.result.dtype)


@operator("neg", "abs")
def sign(site: Site, x: Value) -> Value:
    require(dtype_of(x).kind in ("float", "signed"), "its tensor has no sign")
    return site.map(site.name, getattr(python, site.name), [x], dtype_of(x))


@operator("pow.Tensor_Scalar")
def power(site: Site, x: Value, exponent: float) -> Value:
    require(math.isfinite(exponent), "its exponent is not finite")
    if abs(exponent) == 0.5:  # PyTorch takes a root, which differs at -0 and at -inf.
        root = site.graph.eltwise(_float(site, x), "sqrt")
        return root if exponent > 0 else combine(site, "div", 1, root)
    return site.graph.eltwise(_float(site, x), "pow", 1.0, float(exponent))


@operator(*_overloads("eq", "ne", "lt", "le", "gt", "ge"))
def compare(site: Site, left: Value, right: Any) -> Value:
    dtype = dtype_of(left)
    if is_number(right):
        require(dtype is not BOOLEAN or type(right) is bool, "its sides differ in type")
        dtype = dtype if dtype.is_float or type(right) is not float else F32
        right = site.cast(site.number(right, dtype), dtype)
    require(dtype_of(right) is dtype, "its sides differ in type")
    operands = [site.cast(left, dtype), right]
    return site.map(site.kind, getattr(python, site.kind), operands, BOOLEAN)


@operator("isnan")
def is_nan(site: Site, x: Value) -> Value:
    return site.map("isnan", lambda x: x != x, [x], BOOLEAN)


@operator(*_overloads("bitwise_and", "bitwise_or", "bitwise_xor"))
@operator("logical_and", "logical_or", "logical_xor")
def bitwise(site: Site, left: Value, right: Any) -> Value:
    name, dtype = site.kind.partition("_")[2], site.result.dtype
    operands = [_as(site, each, dtype) for each in (left, right)]
    return site.map(name, getattr(python, f"__{name}__"), operands, dtype)


@operator("bitwise_not", "logical_not")
def invert(site: Site, x: Value) -> Value:
    if site.result.dtype is BOOLEAN:
        return site.map("not", lambda x: x == 0, [x], BOOLEAN)
    return site.map("invert", python.invert, [x], site.result.dtype)


def _select(condition: Expr, x: Expr, y: Expr) -> Expr:
    return where(condition.cast(BOOLEAN), x, y)


@operator("where.self")
def select(site: Site, condition: Value, x: Any, y: Any) -> Value:
    dtype = site.result.dtype
    return site.map("where", _select, [condition, _as(site, x, dtype), _as(site, y, dtype)], dtype)


@operator(*_overloads("masked_fill"))
def masked_fill(site: Site, x: Value, mask: Value, filling: Any) -> Value:
    return select(site, mask, filling, x)
