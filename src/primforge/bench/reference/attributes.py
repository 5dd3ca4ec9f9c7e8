"""What surrounds every primitive: the choice of types, scales, post-ops and the last rounding."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from primforge.bench.reference.activations import activate, prelu
from primforge.bench.reference.conversion import Array, convert, widen
from primforge.bench.reference.estimate import Estimate, closed, real
from primforge.bench.reference.random_numbers import (
    Dropout,
    Stochastic,
    dropout_mask,
    round_at_random,
)
from primforge.bench.reference.scaling import Dynamic, factors, largest
from primforge.core.dtypes import BOOLEAN, F32, F64, S32, DType, parse_dtype


@dataclass(frozen=True)
class Expected:
    """A result before its conversion to `dtype`."""

    estimate: Estimate
    dtype: DType
    rounding: Stochastic | None = None
    computed: Mapping[str, Expected] = field(default_factory=dict)
    """The scale and the zero point, if the call finds them."""

    @property
    def values(self) -> Array:
        return self._stored(self.estimate.values)

    def _stored(self, values: Array) -> Array:
        # A kernel that works in the result's type has nothing left to round.
        if self.rounding is not None and self.dtype is not self.estimate.work:
            with np.errstate(all="ignore"):
                values = round_at_random(values, self.dtype, self.rounding)
        return convert(values, self.dtype)

    def wrong(self, got: Array) -> Array:
        """Which elements of a kernel's result rounding cannot explain."""
        centre, error = self.estimate.values, self.estimate.error
        given, wanted = widen(got), widen(self.values)
        right = (given == wanted) | ((given != given) & (wanted != wanted)) | np.isinf(error)
        if not self.estimate.is_integer and error.any():
            # Conversion keeps order, so the ends of the interval bound the converted value.
            with np.errstate(all="ignore"):
                low, high = (
                    widen(self._stored(np.asarray(end))) for end in (centre - error, centre + error)
                )
            if self.dtype is BOOLEAN:
                right |= (abs(centre) <= error) & (error > 0)
            else:
                right |= (low <= given) & (given <= high)
        return np.asarray(np.logical_not(right))


def _compare(relation: Callable[..., Any]) -> Callable[[Estimate, Estimate], Estimate]:
    return lambda left, right: closed(relation, left, right, ulps=0)


def _equal(left: Estimate, right: Estimate) -> Estimate:
    # Trying an interval's ends would step over the one point at which the two are equal.
    return BINARY["ge"](left, right) * BINARY["le"](left, right)


BINARY: dict[str, Callable[[Estimate, Estimate], Estimate]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": _compare(np.maximum),
    "min": _compare(np.minimum),
    **{name: _compare(getattr(operator, name)) for name in ("ge", "gt", "le", "lt")},
    "eq": _equal,
    "ne": lambda left, right: _equal(left, right) * -1 + 1,
}


def combine(left: Estimate, right: Estimate, algorithm: str, condition: Any) -> Estimate:
    if algorithm != "select":
        return BINARY[algorithm](left, right)
    chosen = Estimate.of(widen(np.asarray(condition)) != 0, left.work)
    return closed(np.where, chosen, left, right, ulps=0)


def _repeated(array: Array, shape: tuple[int, ...]) -> Array:
    if array.ndim == len(shape):
        for axis, (extent, size) in enumerate(zip(array.shape, shape, strict=True)):
            if extent not in (1, size):
                array = array.repeat(size // extent, axis)
    return array


def spread(given: Any, shape: tuple[int, ...], work: DType) -> Estimate:
    """A scale or zero point, with each value repeated over its group."""
    return Estimate.of(_repeated(np.asarray(given), shape), work)


def dequantize(stored: Any, work: DType, scale: Any = None, zero_point: Any = None) -> Estimate:
    value = Estimate.of(stored, work)
    if zero_point is not None:
        value -= spread(zero_point, value.shape, work)
    if scale is not None:
        value *= spread(scale, value.shape, work).as_float()
    return value


@dataclass(frozen=True)
class Eltwise:
    algorithm: str
    alpha: float | None = None
    beta: float | None = None


@dataclass(frozen=True)
class Binary:
    algorithm: str
    operand: Any
    scale: Any = None
    zero_point: Any = None
    condition: Any = None


@dataclass(frozen=True)
class Sum:
    scale: float = 1.0
    zero_point: int = 0
    dtype: str | None = None


@dataclass(frozen=True)
class Prelu:
    weights: Any


@dataclass(frozen=True)
class Custom:
    function: Callable[..., Estimate]
    """Takes an `Estimate` of the running value, then one of each operand."""
    operands: tuple[Any, ...] = ()


PostOp = Eltwise | Binary | Sum | Prelu | Custom


def type_of(given: Any) -> DType:
    return F32 if type(given) is float else parse_dtype(np.asarray(given).dtype)


@dataclass(frozen=True, kw_only=True)
class Attributes:
    """The keywords that every primitive takes. `out` is only read: for its type, and by `Sum`."""

    dtype: object = None
    out: Array | None = None
    post_ops: Sequence[PostOp] = ()
    dst_scale: Any = None
    dst_zero_point: Any = None
    dropout: Dropout | None = None
    rounding: Stochastic | None = None

    def types(
        self,
        main: Sequence[Any],
        *,
        operands: Iterable[Any] = (),
        scales: Iterable[Any] = (),
        accumulates: bool = False,
        default: DType | None = None,
    ) -> tuple[DType, DType]:
        """The result's type and the type of floating-point work. The source leads `main`."""
        types = [type_of(each) for each in main]
        given = self.dtype if self.out is None else self.out.dtype
        result = parse_dtype(given or default or types[0])
        if given is None and not result.is_float:
            if any(each is not None for each in scales) or self._has_floats([*main, *operands]):
                result = F32
            elif accumulates:
                wide = [each for each in types if each.bits == 64]
                result = wide[0] if wide else result if result.bits == 32 else S32
        long = [each.is_integer and each.bits >= 32 for each in (result, *types)]
        return result, F64 if F64 in (result, *types) or (long[0] and any(long[1:])) else F32

    def _has_floats(self, operands: list[Any]) -> bool:
        operands.append(None if self.dropout is None else 1.0)
        for step in self.post_ops:
            match step:
                case Binary():
                    operands += [step.operand, None if step.scale is None else 1.0]
                case Prelu():
                    operands.append(step.weights)
                case Custom():
                    operands += step.operands
        return any(type_of(each).is_float for each in operands if each is not None)

    def finish(self, value: Estimate, dtype: DType) -> Expected:
        if self.dropout is not None:
            value = self._drop(value.as_float(), self.dropout)
        for step in self.post_ops:
            value = self._apply(step, value)
        if isinstance(self.dst_scale, Dynamic):
            return self._with_own_scales(value.as_float(), dtype, self.dst_scale)
        if self.dst_scale is not None:
            value /= spread(self.dst_scale, value.shape, value.work)
        if self.dst_zero_point is not None:
            value += spread(self.dst_zero_point, value.shape, value.work)
        if self.rounding is not None and dtype.is_float:
            value = value.as_float()
        return Expected(value, dtype, self.rounding)

    def _with_own_scales(self, value: Estimate, dtype: DType, dynamic: Dynamic) -> Expected:
        found, shape = factors(value, dtype, dynamic), value.shape
        value /= found["scale"].rearranged(lambda each: _repeated(each, shape))
        if "zero_point" in found:
            value += found["zero_point"].rearranged(lambda each: _repeated(each, shape))
        if dtype.is_float:
            value = real(lambda each: np.clip(each, -largest(dtype), largest(dtype)), value, ulps=0)
        whole_bytes = (
            parse_dtype(dtype.name.replace("4", "8"))
            if dtype.bits == 4 and dtype.is_integer
            else dtype
        )
        types = {"scale": parse_dtype(dynamic.scale_dtype), "zero_point": whole_bytes}
        computed = {name: Expected(each, types[name]) for name, each in found.items()}
        return Expected(value, dtype, self.rounding, computed)

    @staticmethod
    def _drop(value: Estimate, dropout: Dropout) -> Estimate:
        p = Estimate.of(np.asarray(dropout.p).reshape(()), value.work).as_float()
        share = Estimate.of(1.0, value.work) - activate(p, "relu")
        kept = dropout_mask(value.shape, dropout, value.work.scalar)
        scaled = value * (Estimate.of(1.0, value.work) / share)
        return scaled.rearranged(lambda each: np.where(kept, each, 0.0))

    def _apply(self, step: PostOp, value: Estimate) -> Estimate:
        match step:
            case Eltwise():
                return activate(value, step.algorithm, step.alpha, step.beta)
            case Binary():
                operand = dequantize(step.operand, value.work, step.scale, step.zero_point)
                return combine(value, operand, step.algorithm, step.condition)
            case Sum():
                assert self.out is not None
                stored = self.out.view(parse_dtype(step.dtype or self.out.dtype).numpy)
                scale = None if step.scale == 1 else step.scale
                return value + dequantize(stored, value.work, scale, step.zero_point or None)
            case Prelu():
                return prelu(value, Estimate.of(step.weights, value.work))
            case Custom():
                operands = [Estimate.of(each, value.work).as_float() for each in step.operands]
                return step.function(value.as_float(), *operands)
