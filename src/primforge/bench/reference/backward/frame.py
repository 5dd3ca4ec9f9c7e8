"""What surrounds every backward pass: types, the forward's attributes, and the last rounding."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from primforge.bench.reference.attributes import (
    Attributes,
    Binary,
    Eltwise,
    Expected,
    PostOp,
    Prelu,
    Sum,
    dequantize,
    spread,
    type_of,
)
from primforge.bench.reference.backward.slopes import leak, slope_at_result, slope_at_source
from primforge.bench.reference.conversion import Array, widen
from primforge.bench.reference.estimate import Estimate, real, total
from primforge.bench.reference.primitives import quietly
from primforge.bench.reference.random_numbers import Dropout, Stochastic
from primforge.core.dtypes import F32, F64, DType, parse_dtype

Gradients = Mapping[str, Callable[[], Estimate]]
"""By the inputs' names. Only those that are asked for are computed."""

_MINOR = ("bias", "scale", "shift", "mask")
"""Their types have a say in the precision only through their gradients."""


class Upstream(NamedTuple):
    """What a rule is given beside the forward's arguments."""

    gradient: Estimate
    """Of the operation's own result, before any attribute changed that."""
    saved: Mapping[str, Estimate]
    """With `dst` only if it is that same result."""
    dropout: Dropout | None
    """For the rule that applies it by itself."""


def summed_to(gradient: Estimate, shape: tuple[int, ...]) -> Estimate:
    """The gradient of a tensor that was broadcast from `shape`."""
    padded = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (total(gradient, axes) if axes else gradient).rearranged(
        lambda each: each.reshape(shape)
    )


def _share(step: Binary, value: Estimate) -> Estimate | float:
    operand = dequantize(step.operand, value.work, step.scale, step.zero_point).as_float()
    match step.algorithm:
        case "add" | "sub":
            return 1.0
        case "mul":
            return operand
        case "div":
            return (Estimate.of(1.0, value.work) / operand).blurred(1)
        case "select":
            return Estimate.of(widen(np.asarray(step.condition)) != 0, value.work).as_float()
        case "max" | "min":
            # At a tie any share from none to all of it is a slope.
            lead = (value - operand) * (1.0 if step.algorithm == "max" else -1.0)
            share = real(lambda each: (np.sign(each) + 1) / 2, lead, ulps=0)
            return replace(share, error=np.where(lead.values == 0, 0.5, share.error))
    return 0.0


def _slope(step: PostOp, value: Callable[[], Estimate], work: DType) -> Estimate | float:
    """Of a post-op, at the value that it is given."""
    match step:
        case Eltwise():
            return slope_at_source(value(), step.algorithm, step.alpha, step.beta)
        case Prelu():
            return leak(value(), Estimate.of(step.weights, work))
        case Sum() | Binary(algorithm="add" | "sub"):
            return 1.0
        case Binary():
            return _share(step, value())
    raise NotImplementedError("the reference knows no slope of a custom post-op")


def _before_post_ops(
    gradient: Estimate,
    steps: Sequence[PostOp],
    forward: Callable[[Sequence[PostOp]], Estimate],
    result: Estimate | None,
) -> Estimate:
    for place, step in reversed(list(enumerate(steps))):
        is_plain_relu = isinstance(step, Eltwise) and step.algorithm == "relu" and not step.alpha
        if result is not None and is_plain_relu and place == len(steps) - 1:
            gradient *= slope_at_result(result, "relu")
        else:
            gradient *= _slope(step, partial(forward, steps[:place]), gradient.work)
    return gradient


def backward_of(
    forward: Callable[..., Expected], *inputs: str, drops_inside: bool = False
) -> Callable[[Callable[..., Gradients]], Callable[..., dict[str, Expected]]]:
    """Makes a backward pass of a rule, which gets an `Upstream` and the forward's arguments.

    Of those, `inputs` come as estimates of their real values.
    """

    def decorate(rule: Callable[..., Gradients]) -> Callable[..., dict[str, Expected]]:
        signature = inspect.signature(rule)

        @quietly
        def backward(
            diff_dst: Array,
            *arguments: Any,
            saved: Mapping[str, Array] | None = None,
            wrt: Sequence[str] | None = None,
            dtype: Mapping[str, Any] | None = None,
            post_ops: Sequence[PostOp] = (),
            dropout: Dropout | None = None,
            rounding: Stochastic | None = None,
            dst_scale: Any = None,
            dst_zero_point: Any = None,
            **keywords: Any,
        ) -> dict[str, Expected]:
            factors = {
                name: keywords.pop(name)
                for name in list(keywords)
                if name.endswith(("_scale", "_zero_point"))
            }
            _, *pairs = signature.bind(None, *arguments, **keywords).arguments.items()
            given = dict(pairs)
            stored = {name: given[name] for name in inputs if given.get(name) is not None}
            types = {name: type_of(each) for name, each in stored.items()}
            types |= {name: parse_dtype(each) for name, each in (dtype or {}).items()}
            deciding = [name for name in types if name not in _MINOR or wrt is None or name in wrt]
            work = F64 if F64 in (type_of(diff_dst), *map(types.get, deciding)) else F32
            kept = {
                name: Estimate.of(each, work).as_float()
                for name, each in (saved or {}).items()
                if inputs[0] not in stored or (type_of(each).is_float and type_of(each).bits > 8)
            }
            gradient = Estimate.of(diff_dst, work).as_float()
            if dst_scale is not None:
                gradient = (gradient / spread(dst_scale, gradient.shape, work)).blurred(1)
            if dst_scale is not None or dst_zero_point is not None:
                kept.pop("dst", None)

            def value_after(steps: Sequence[PostOp]) -> Estimate:
                attributes = {"dtype": work, "post_ops": steps, "dropout": dropout, **factors}
                return forward(**given, **attributes).estimate.as_float()

            result = kept.pop("dst", None) if post_ops else None
            gradient = _before_post_ops(gradient, post_ops, value_after, result)
            if dropout is not None and not drops_inside:
                gradient = Attributes(dropout=dropout).finish(gradient, work).estimate
                kept.pop("dst", None)
            reals = {
                name: dequantize(
                    each, work, factors.get(f"{name}_scale"), factors.get(f"{name}_zero_point")
                ).as_float()
                for name, each in stored.items()
            }
            found = rule(Upstream(gradient, kept, dropout), **given | reals)

            def finished(name: str) -> Expected:
                value = found[name]()
                if (scale := factors.get(f"{name}_scale")) is not None:
                    value *= spread(scale, value.shape, work)
                return Expected(value, types.get(name, type_of(diff_dst)), rounding)

            every = [name for name in found if name in stored or name == inputs[0]]
            return {name: finished(name) for name in (every if wrt is None else wrt)}

        return backward

    return decorate
