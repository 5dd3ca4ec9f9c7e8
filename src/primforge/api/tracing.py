"""Recording a user's function as a `Trace`: plain data, which can be a cache key and be pickled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

from primforge.core import checks
from primforge.core.errors import Error, InvalidArgument
from primforge.core.foreign import reason
from primforge.maths.post_ops import Trace

MAX_TRACE_STEPS = 512


def _forward(function: str) -> Callable[[Traced, object], Traced]:
    return lambda left, right: record(function, left, right)


def _reflected(function: str) -> Callable[[Traced, object], Traced]:
    return lambda right, left: record(function, left, right)


class Traced:
    """Stands for an element while a custom post-op's function runs."""

    __slots__ = ("_place", "_steps")
    __array_ufunc__ = None  # Makes NumPy's scalars defer to the operators here.

    def __init__(self, steps: list[tuple[Any, ...]], step: tuple[Any, ...]) -> None:
        if len(steps) >= MAX_TRACE_STEPS:
            raise InvalidArgument(
                f"fn takes more than {MAX_TRACE_STEPS} steps, which is the limit. "
                "Simplify it, or spread it over several post-ops."
            )
        self._steps, self._place = steps, len(steps)
        steps.append(step)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lt__, __le__, __gt__, __ge__ = map(_forward, ("lt", "le", "gt", "ge"))
    __rpow__ = _reflected("pow")

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return record("eq", self, other)

    def __ne__(self, other: object) -> Traced:  # type: ignore[override]
        return record("ne", self, other)

    def __pow__(self, exponent: object) -> Traced:
        if isinstance(exponent, Traced):
            return record("pow", self, exponent)
        return record_activation(self, ("pow", 1.0, _constant(exponent)))

    def __neg__(self) -> Traced:
        return record("neg", self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return record_activation(self, ("abs", None, None))

    def __invert__(self) -> Traced:
        return record("not", self)

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "fn branches on its value (with if, and, or, min or max), but it runs once for all "
            "elements. Use pf.math.where, pf.math.minimum, pf.math.maximum, & and |."
        )

    def __float__(self) -> NoReturn:
        raise InvalidArgument(
            "fn converts its value to a Python number, but it runs once for all elements. "
            "Use the functions of pf.math, not those of math or NumPy."
        )


class _Outside(list[tuple[Any, ...]]):
    """The steps of a calculation on constants alone, which join a trace when they meet one."""


def _constant(given: object) -> float:
    if issubclass(type(given), float) and math.isnan(given):  # type: ignore[arg-type]
        return math.nan  # One plain object, so that traces that hold it are equal, and pickle.
    try:
        return float(checks.number(given, "a constant"))
    except InvalidArgument:
        raise InvalidArgument(
            f"fn uses a {type(given).__name__} where it needs a number or one of its arguments. "
            "Pass an array as an operand: pf.post.custom(lambda x, other: ..., array)."
        ) from None


def _place_in(steps: list[tuple[Any, ...]], value: object) -> int:
    if not isinstance(value, Traced):
        return Traced(steps, ("number", _constant(value)))._place
    if value._steps is steps:
        return value._place
    if not isinstance(value._steps, _Outside):
        raise InvalidArgument("fn uses a value from another post-op's function. Use only its own.")
    shift = len(steps)
    for function, *rest in value._steps[: value._place + 1]:
        places = {"number": 0, "eltwise": 1}.get(function, len(rest))
        Traced(steps, (function, *(place + shift for place in rest[:places]), *rest[places:]))
    return shift + value._place


def _steps_of(arguments: tuple[object, ...]) -> list[tuple[Any, ...]]:
    traces = (each._steps for each in arguments if isinstance(each, Traced))
    return next((steps for steps in traces if not isinstance(steps, _Outside)), _Outside())


def record(function: str, *arguments: object) -> Traced:
    steps = _steps_of(arguments)
    return Traced(steps, (function, *[_place_in(steps, each) for each in arguments]))


def record_activation(x: object, parameters: tuple[Any, ...]) -> Traced:
    steps = _steps_of((x,))
    return Traced(steps, ("eltwise", _place_in(steps, x), *parameters))


def trace(function: Any, inputs: int) -> Trace:
    steps: list[tuple[Any, ...]] = []
    try:
        result = function(*[Traced(steps, ("input", number)) for number in range(inputs)])
    except Error:
        raise
    except Exception as error:
        raise InvalidArgument(
            f"fn raised {type(error).__name__}: {reason(error)}. It must be a function of the "
            f"value and {inputs - 1} operands, written with operators and pf.math."
        ) from error
    if result is None:
        raise InvalidArgument("fn returned None: it must return the new value.")
    return tuple(steps[: _place_in(steps, result) + 1])
