"""Numbers that carry a bound on their rounding error.

A fixed tolerance is too tight where terms cancel and hides a wrong element where they do not. So
each step adds what it can lose in the type that a kernel works in. A step that loses nothing adds
nothing, which makes the check of small whole numbers an exact one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from primforge.bench.reference.conversion import Array, widen
from primforge.core.dtypes import F32, DType

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Estimate:
    values: Array
    """f64, or exact integers: s64 while they fit, else Python's."""
    error: Array
    """How far a kernel's value may lie from each. Where it is infinite, any value will do."""
    work: DType
    """The type of a kernel's floating-point arithmetic."""

    @staticmethod
    def of(given: Any, work: DType) -> Estimate:
        values = widen(np.asarray(given))
        if values.dtype == np.float64:
            values = values.astype(work.numpy).astype(np.float64)
        return Estimate(values, np.zeros(values.shape), work)

    @property
    def is_integer(self) -> bool:
        return self.values.dtype != np.float64

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rearranged(self, move: Callable[[Array], Array]) -> Estimate:
        return Estimate(move(self.values), move(self.error), self.work)

    def as_float(self) -> Estimate:
        if not self.is_integer:
            return self
        return _rounded(self.values.astype(np.float64), self.error, self.work, ulps=1)

    def blurred(self, ulps: float, of: Array | None = None) -> Estimate:
        """Allow for rounding inside a function, even where its result happens to be short.

        `of` is the size of what is rounded there, if that is not the result's.
        """
        value = self.as_float()
        extra = ulps * _ulp(value.values if of is None else of, self.work)
        return Estimate(value.values, value.error + extra, self.work)

    def flushed(self) -> Estimate:
        """Allow 0 for the tiniest results, as docs/accuracy.md does for some functions."""
        size = abs(self.values)
        extra = np.where(size < (1e-36 if self.work is F32 else 1e-304), size, 0.0)
        return Estimate(self.values, self.error + extra, self.work)

    def __add__(self, other: Estimate | float) -> Estimate:
        return closed(operator.add, self, other)

    def __sub__(self, other: Estimate | float) -> Estimate:
        return closed(operator.sub, self, other)

    def __mul__(self, other: Estimate | float) -> Estimate:
        return closed(operator.mul, self, other)

    def __truediv__(self, other: Estimate | float) -> Estimate:
        return real(operator.truediv, self, other)


def _estimates(first: Estimate, others: tuple[Estimate | float, ...]) -> list[Estimate]:
    return [
        each if isinstance(each, Estimate) else Estimate.of(each, first.work)
        for each in (first, *others)
    ]


def _ulp(values: Array, work: DType) -> Array:
    limits = np.finfo(work.numpy)
    spacing = abs(values) * float(limits.eps) + float(limits.smallest_subnormal)
    # In f64 the reference rounds as much as the kernel does.
    return np.where(np.isfinite(values), spacing * (1 if work is F32 else 2), 0.0)


def _rounded(values: Array, error: Array, work: DType, ulps: float) -> Estimate:
    short = values.astype(np.float32)
    if work is F32:
        values = np.where(np.isinf(short), short, values)
    lossless = (short == values) & (error == 0)
    return Estimate(values, np.where(lossless, 0.0, error + ulps * _ulp(values, work)), work)


def _peak(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min())) if integers.size else 0


def _integers(values: Any, unknown: Any, work: DType, limit: int = 2**64) -> Estimate:
    values = np.asarray(values, object if isinstance(values, int) else None)
    if values.dtype == object:  # Kernels wrap past 64 bits.
        unknown = unknown | (values < -(2**63)) | (values >= limit)
    else:
        values = values.astype(np.int64)
    return Estimate(values, np.where(unknown, np.inf, np.zeros(values.shape)), work)


def real(
    function: Callable[..., Any], first: Estimate, *others: Estimate | float, ulps: float = 1
) -> Estimate:
    """Apply a function in floating point. Errors pass through by trying each argument's ends."""
    arguments = [each.as_float() for each in _estimates(first, others)]
    values = np.asarray(function(*[each.values for each in arguments]), np.float64)
    error = np.zeros(values.shape)
    if any(each.error.any() for each in arguments):
        ends = [
            (each.values - each.error, each.values + each.error)
            if each.error.any()
            else (each.values,)
            for each in arguments
        ]
        for corner in itertools.product(*ends):
            moved = np.asarray(function(*corner), np.float64)
            same = (moved == values) | (np.isnan(moved) & np.isnan(values))
            distance = np.nan_to_num(abs(moved - values), nan=np.inf, posinf=np.inf)
            error = np.maximum(error, np.where(same, 0.0, distance))
        for each in arguments:
            error = np.where(np.isinf(each.error), np.inf, error)
    return _rounded(values, error, first.work, ulps)


def closed(
    function: Callable[..., Any], first: Estimate, *others: Estimate | float, ulps: float = 1
) -> Estimate:
    """Apply a function that takes integers to integers, exactly if that is what it is given."""
    arguments = _estimates(first, others)
    if not all(each.is_integer for each in arguments):
        return real(function, *arguments, ulps=ulps)
    wide = object if any(_peak(each.values) >= 2**31 for each in arguments) else np.int64
    # The extra axis keeps NumPy from turning a lone Python integer into a fixed-width scalar.
    values = function(*[each.values.astype(wide)[..., None] for each in arguments])[..., 0]
    return _integers(values, sum(each.error for each in arguments) != 0, first.work)


def _step(values: Array) -> float:
    """The largest power of two of which every finite value is a multiple."""
    fraction, exponent = np.frexp(values[np.isfinite(values) & (values != 0)])
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(np.float64), exponent - 53).min(initial=1.0))


def _summed(
    values: Array, error: Array, magnitude: Array, step: float, ulps: float, work: DType
) -> Estimate:
    """Terms on a common grid whose magnitudes add up to a short number are exact in any order."""
    lossless = (magnitude < step * 2**24) & (step >= 2.0**-149) & (error == 0)
    error = np.where(lossless, 0.0, error + ulps * _ulp(magnitude, work))
    return _rounded(np.asarray(values), np.where(np.isnan(error), np.inf, error), work, ulps=0)


def _limit(*operands: Estimate) -> int:
    """Where an accumulator wraps: it is signed, unless an operand is u64."""
    return 2**64 if any(each.values.dtype == object for each in operands) else 2**63


def count(terms: Estimate, axes: Axes) -> int:
    return math.prod([terms.shape[axis] for axis in axes])


def total(terms: Estimate, axes: Axes) -> Estimate:
    """The sum over `axes`, which stay with size 1, about as accurate as a pairwise sum."""
    return total_by(lambda each: each.sum(axes, keepdims=True), terms, count(terms, axes))


def total_by(add: Callable[[Array], Array], terms: Estimate, length: int) -> Estimate:
    """The sums that `add` forms, each of at most `length` terms."""
    error = add(terms.error)
    if terms.is_integer:
        wide = object if _peak(terms.values) * length >= 2**63 else np.int64
        return _integers(add(terms.values.astype(wide)), error != 0, terms.work, _limit(terms))
    values, magnitude = add(terms.values), add(abs(terms.values))
    depth = min(length, 16 + length.bit_length())
    return _summed(values, error, magnitude, _step(terms.values), depth, terms.work)


def average(terms: Estimate, axes: Axes) -> Estimate:
    return total(terms, axes) / count(terms, axes)


def product(factors: Estimate, axes: Axes) -> Estimate:
    if factors.is_integer:
        unknown = factors.error.any(axes, keepdims=True)
        values = factors.values.astype(object).prod(axes, keepdims=True)
        return _integers(values, unknown, factors.work, _limit(factors))
    values = np.asarray(factors.values.prod(axes, keepdims=True))
    largest = (abs(factors.values) + factors.error).prod(axes, keepdims=True)
    error = np.where(np.isfinite(values), abs(largest - abs(values)), 0.0)
    return _rounded(values, error, factors.work, ulps=count(factors, axes))


def extreme(choose: np.ufunc, terms: Estimate, axes: Axes, of_nothing: float) -> Estimate:
    values = choose.reduce(terms.values, axes, keepdims=True, initial=of_nothing)
    error = terms.error.max(axes, keepdims=True, initial=0.0)
    return Estimate(np.asarray(values, terms.values.dtype), np.asarray(error), terms.work)


def finite_sizes(values: Array) -> Array:
    return np.where(np.isfinite(values), abs(values), 0.0)


def matrix_product(left: Estimate, right: Estimate) -> Estimate:
    """NumPy's matmul, with its terms added in any order."""
    return contraction(operator.matmul, left, right, left.shape[-1])


def contraction(
    multiply: Callable[[Array, Array], Array], left: Estimate, right: Estimate, depth: int
) -> Estimate:
    """The sums that `multiply` forms, each of at most `depth` products added in any order."""
    if left.is_integer and right.is_integer:
        # f64 is exact below 2^53, and far quicker than NumPy's integer loop.
        small = _peak(left.values) * _peak(right.values) * depth < 2**53
        wide = np.float64 if small else object
        values = multiply(left.values.astype(wide), right.values.astype(wide))
        return _integers(values, False, left.work, _limit(left, right))
    left, right = left.as_float(), right.as_float()
    sizes = [finite_sizes(each.values) for each in (left, right)]
    step = _step(left.values) * _step(right.values)
    magnitude = np.asarray(multiply(sizes[0], sizes[1]))
    error = np.zeros(magnitude.shape)
    if left.error.any() or right.error.any():
        error += multiply(left.error, sizes[1] + right.error) + multiply(sizes[0], right.error)
    values = multiply(left.values, right.values)
    return _summed(values, error, magnitude, step, depth / 2 + 1, left.work)
