"""The derivatives of the activations and of post-ops, each times an incoming gradient.

Where a function is flat the gradient is selected away and not multiplied, so that an infinite or
NaN one stops there. At a kink the choice is oneDNN's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from primforge.core.dtypes import BOOLEAN
from primforge.ir.expr import Expr, constant, greater, multiply_add, where
from primforge.maths import activations, elementary
from primforge.maths.activations import ACTIVATIONS, parameters_of
from primforge.maths.arithmetic import Arithmetic
from primforge.maths.elementary import Scalar, clamp, exp_limits, exp_nonpositive
from primforge.maths.post_ops import PostOp, Trace, replayed_steps

Derivative = Callable[..., Expr]
"""Of the gradient, a value, and the activation's parameters."""


def _relu(gradient: Expr, x: Expr, alpha: Expr) -> Expr:
    return where(x <= 0, 0 if alpha.equals(0) else gradient * alpha, gradient)


def _bell(x: Expr) -> tuple[Expr, Expr]:
    """The logistic function and its slope, without the cancellation of s (1 - s)."""
    small = exp_nonpositive(-abs(x))
    large = 1 / (1 + small)
    small *= large
    return where(x < 0, small, large), small * large


def _finite(x: Expr) -> Expr:
    """Held where a `_bell` has vanished, so that their product is 0 and not NaN."""
    limit = -2 * exp_limits(x.dtype)[0]
    return clamp(x, -limit, limit)


def _swish(gradient: Expr, x: Expr, alpha: Expr) -> Expr:
    if alpha.equals(0):
        return gradient * 0.5
    scaled = _finite(x * alpha)
    logistic, slope = _bell(scaled)
    return gradient * multiply_add(scaled, slope, logistic)


def _gelu_tanh(gradient: Expr, x: Expr) -> Expr:
    x, linear = _finite(x), 2 * math.sqrt(2 / math.pi)
    cubic, square = 0.044715 * linear, x * x
    # The exponential is multiplied by over 200, so it is kept from vanishing for two bits more.
    lowest = exp_limits(x.dtype)[0] - 2 * elementary.LOG_TWO
    exponent = greater(lowest, -abs(x * multiply_add(square, cubic, linear)))
    near_one, scale = elementary.exp_factors(exponent, 2)
    four_small = near_one * scale
    large = 1 / multiply_add(four_small, 0.25, 1)
    steepness = x * multiply_add(square, 3 * cubic, linear) * large
    tail = where(x < 0, steepness + 1, steepness) * (0.25 * large) * four_small
    return gradient * where(x < 0, tail, large + tail)


def _gelu_erf(gradient: Expr, x: Expr) -> Expr:
    magnitude, density, ratio, scale = elementary.normal_tail_parts(abs(x))
    on_the_left = density * scale * multiply_add(magnitude, -1 / math.sqrt(2 * math.pi), ratio)
    return gradient * where(x < 0, on_the_left, 1 - on_the_left)


def _mish(gradient: Expr, x: Expr) -> Expr:
    x = clamp(x, 2 * exp_limits(x.dtype)[0], (x.dtype.mantissa_bits + 8) * elementary.LOG_TWO / 2)
    exponential = elementary.exp(x)
    square_less_one = exponential * (exponential + 2)
    inverse = 1 / (square_less_one + 2)
    rest = 4 * x * (exponential * inverse) * (exponential + 1)
    return gradient * ((square_less_one + rest) * inverse)


def _hardsigmoid(gradient: Expr, x: Expr, alpha: Expr, beta: Expr) -> Expr:
    line = activations.hard_slope(x, alpha, beta)
    return where((line <= 0) | (line >= 1), 0, gradient * alpha)


def _hardswish(gradient: Expr, x: Expr, alpha: Expr, beta: Expr) -> Expr:
    line = activations.hard_slope(x, alpha, beta)
    return where(line <= 0, 0, where(line >= 1, gradient, gradient * multiply_add(x, alpha, line)))


def _power(gradient: Expr, x: Expr, alpha: Expr, beta: Expr) -> Expr:
    if beta.equals(0):
        return constant(0, x.dtype)
    less_one = constant(beta.attribute - 1, x.dtype) if beta.is_constant else beta - 1
    return gradient * (alpha * beta * elementary.power(x, less_one))


def _clip_v2(gradient: Expr, x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return where((x <= alpha) | (x >= beta), 0, gradient)


_FROM_SOURCE: dict[str, Derivative] = {
    "relu": _relu,
    "tanh": lambda gradient, x: gradient * (4 * _bell(2 * x)[1]),
    "elu": lambda gradient, x, alpha: gradient * where(x > 0, 1, alpha * exp_nonpositive(x)),
    "square": lambda gradient, x: gradient * (2 * x),
    "abs": lambda gradient, x: where(x > 0, gradient, where(x < 0, -gradient, x - x)),
    "sqrt": lambda gradient, x: gradient / (2 * activations.sqrt(x)),
    "linear": lambda gradient, x, alpha, beta: gradient * alpha,
    "soft_relu": lambda gradient, x, alpha: gradient * _bell(x * alpha)[0],
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "logistic": lambda gradient, x: gradient * _bell(x)[1],
    "exp": lambda gradient, x: gradient * elementary.exp(x),
    "log": lambda gradient, x: gradient / x,
    "swish": _swish,
    "gelu_tanh": _gelu_tanh,
    "gelu_erf": _gelu_erf,
    "mish": _mish,
    "clip": lambda gradient, x, alpha, beta: where((x <= alpha) | (x > beta), 0, gradient),
    "clip_v2": _clip_v2,
    "pow": _power,
    "round": lambda gradient, x: constant(0, x.dtype),
}
_FROM_RESULT: dict[str, Derivative] = {
    "relu": _relu,
    "tanh": lambda gradient, y: gradient * multiply_add(-y, y, 1),
    "elu": lambda gradient, y, alpha: gradient * where(y > 0, 1, y + alpha),
    "sqrt": lambda gradient, y: gradient / (2 * y),
    "logistic": lambda gradient, y: gradient * (y * (1 - y)),
    "exp": lambda gradient, y: gradient * y,
    "clip_v2": _clip_v2,
}


def follows_from_result(name: str, alpha: float | None) -> bool:
    """With a negative alpha, relu and elu give a positive result on both sides."""
    return name in _FROM_RESULT and not (name in ("relu", "elu") and (alpha or 0) < 0)


def through_activation(
    parameters: Sequence[Any], gradient: Expr, value: Expr, scalar: Scalar, *, is_result: bool
) -> Expr:
    """`parameters` are the algorithm, alpha and beta, and `value` its source or its result."""
    name, alpha, beta = parameters
    given = parameters_of(ACTIVATIONS[name], alpha, beta, scalar, value.dtype)
    return (_FROM_RESULT if is_result else _FROM_SOURCE)[name](gradient, value, *given)


def _through_pair(
    function: str, first: Expr, second: Expr, one: Expr | None, other: Expr | None
) -> Expr | None:
    """`one` and `other` are the gradients that the two arguments carry, and None is 0."""
    if function in ("max", "maximum", "min", "minimum"):
        loses = first < second if function.startswith("max") else first > second
        zero = constant(0, first.dtype)
        return where(loses, zero if other is None else other, zero if one is None else one)
    if function not in ("add", "sub", "mul", "div", "pow"):
        return None
    terms = []
    if one is not None:
        if function == "pow":
            one = where(second == 0, 0, one * second * elementary.power(first, second - 1))
        terms.append({"mul": one * second, "div": one / second}.get(function, one))
    if other is not None:
        if function == "pow":
            logarithm = where(first == 0, 0, elementary.log(first))
            other *= elementary.power(first, second) * logarithm
        choices = {"sub": -other, "mul": other * first, "div": -other * (first / second) / second}
        terms.append(choices.get(function, other))
    return terms[0] + terms[1] if len(terms) == 2 else terms[0]


_OF_ONE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "neg": lambda gradient, x: -gradient,
    "expm1": lambda gradient, x: gradient * elementary.exp(x),
    "log1p": lambda gradient, x: gradient / (1 + x),
    "erf": lambda gradient, x: gradient * (2 / math.sqrt(math.pi) * exp_nonpositive(-x * x)),
}


def _through_trace(
    trace: Trace, gradient: Expr, inputs: Sequence[Expr], arithmetic: Arithmetic, scalar: Scalar
) -> Expr | None:
    values = list(map(arithmetic.to_real, replayed_steps(trace, inputs, arithmetic, scalar)))
    carried: list[Expr | None] = []
    for function, *arguments in trace:
        found = None
        if function == "input":
            found = gradient if arguments[0] == 0 else None
        elif function == "eltwise" or function in _OF_ONE:
            step, *rest = arguments
            if (given := carried[step]) is not None and rest:
                found = through_activation(rest, given, values[step], scalar, is_result=False)
            elif given is not None:
                found = _OF_ONE[function](given, values[step])
        elif function != "number" and any(carried[step] is not None for step in arguments):
            if function == "where":
                zero = constant(0, gradient.dtype)
                choices = (zero if (it := carried[step]) is None else it for step in arguments[1:])
                found = where(values[arguments[0]] != 0, *choices)
            elif len(arguments) == 2:
                one, other = arguments
                pair = values[one], values[other], carried[one], carried[other]
                found = _through_pair(function, *pair)
        carried.append(found)
    return carried[-1]


def through_post_op(
    step: PostOp,
    gradient: Expr,
    value: Expr,
    tensors: dict[str, Expr],
    arithmetic: Arithmetic,
    scalar: Scalar,
) -> Expr:
    """`value` is what the step is applied to. Its operands are taken as constants."""
    if step.kind == "eltwise":
        return through_activation(step.parameters, gradient, value, scalar, is_result=False)
    if step.kind == "custom":
        inputs = [value, *tensors.values()]
        found = _through_trace(step.parameters[0], gradient, inputs, arithmetic, scalar)
    else:
        quantization = tensors.get("_scale"), tensors.get("_zero_point")
        other = arithmetic.to_real(arithmetic.dequantize(tensors[""], *quantization))
        if step.kind == "prelu":
            return _relu(gradient, value, other)
        if step.parameters[0] == "select":
            return where(tensors["_condition"].cast(BOOLEAN), gradient, 0)
        found = _through_pair(step.parameters[0], value, other, gradient, None)
    return constant(0, gradient.dtype) if found is None else found
