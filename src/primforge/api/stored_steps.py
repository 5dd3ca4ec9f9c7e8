"""Post-ops that `pf.post` did not make, such as pickled ones, held to what it could have made.

A broken rule raises any exception, which the caller reports in its own words.
"""

from __future__ import annotations

import math
from typing import Any

from primforge.api.tracing import MAX_TRACE_STEPS
from primforge.core import checks
from primforge.core.dtypes import parse_dtype
from primforge.maths.arithmetic import BINARY_ALGORITHMS
from primforge.maths.post_ops import ARITIES, PostOp, Trace
from primforge.ops.binary import check_condition
from primforge.ops.eltwise import activation_parameters

_QUANTIZATION = {"_scale", "_zero_point"}


def _place(given: Any, count: int) -> int:
    if type(given) is not int or not 0 <= given < count:
        raise ValueError("a custom function uses a value that it does not have")
    return given


def _step(place: int, inputs: int, function: Any, *arguments: Any) -> tuple[Any, ...]:
    function = checks.choice(function, "a custom step", ("input", "number", "eltwise", *ARITIES))
    if function == "eltwise":
        return function, _place(arguments[0], place), *activation_parameters(*arguments[1:])
    if len(arguments) != ARITIES.get(function, 1):
        raise ValueError(f"{function} has {len(arguments)} arguments")
    if function == "number":
        number = float(arguments[0])
        return function, math.nan if math.isnan(number) else number
    return function, *[_place(each, inputs if function == "input" else place) for each in arguments]


def _trace(steps: Any, inputs: int) -> Trace:
    if type(steps) is not tuple or not 0 < len(steps) <= MAX_TRACE_STEPS:
        raise ValueError(f"a custom function must have 1 to {MAX_TRACE_STEPS} steps")
    return tuple([_step(place, inputs, *step[:6]) for place, step in enumerate(steps)])


def stored_post_op(kind: Any, parameters: Any, suffixes: Any) -> PostOp:
    kind = checks.choice(kind, "a post-op", ("eltwise", "binary", "sum", "prelu", "custom"))
    if type(parameters) is not tuple or type(suffixes) is not tuple:
        raise ValueError("a post-op's parameters and names must be tuples")
    if any(type(suffix) is not str for suffix in suffixes):
        raise ValueError("the names of a post-op's tensors must be text")
    names = set(suffixes)
    if kind == "eltwise":
        parameters, fits = activation_parameters(*parameters), not names
    elif kind == "binary":
        (algorithm,) = parameters
        parameters = (checks.choice(algorithm, "algorithm", BINARY_ALGORITHMS),)
        check_condition(parameters[0], "_condition" in names)
        fits = names - _QUANTIZATION - {"_condition"} == {""}
    elif kind == "sum":
        (dtype,) = parameters
        parameters = (None if dtype is None else parse_dtype(dtype).name,)
        fits = names <= _QUANTIZATION
    elif kind == "prelu":
        fits = suffixes == ("",) and not parameters
    else:
        (steps,) = parameters
        parameters = (_trace(steps, 1 + len(suffixes)),)
        fits = suffixes == tuple(f"_{number}" if number else "" for number in range(len(names)))
    if not fits or len(names) != len(suffixes):
        raise ValueError(f"a {kind} post-op cannot have the tensors {suffixes}")
    return PostOp(kind, parameters, suffixes)
