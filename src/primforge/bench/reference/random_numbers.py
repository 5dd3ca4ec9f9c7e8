"""The random numbers of dropout and of stochastic rounding, as docs/reference.md defines them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from primforge.bench.reference.conversion import Array
from primforge.core.dtypes import BOOLEAN, F64, DType


@dataclass(frozen=True)
class Dropout:
    p: Any
    seed: Any
    offset: Any = 0


@dataclass(frozen=True)
class Stochastic:
    seed: Any


def _word(given: Any) -> Array:
    return np.array([int(np.asarray(given).reshape(())) % 2**64], np.uint64)


def _scrambled(words: Array) -> Array:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


def _uniform(shape: tuple[int, ...], seed: Array, offset: Any = 0) -> Array:
    steps = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) + _word(offset)
    words = _scrambled(_scrambled(seed) + steps * np.uint64(0x9E3779B97F4A7C15))
    return ((words >> np.uint64(40)) / 2**24).reshape(shape)


def dropout_mask(shape: tuple[int, ...], dropout: Dropout, work: Any = np.float32) -> Array:
    """True where an element is kept."""
    p = np.asarray(dropout.p).astype(work).reshape(())
    return np.asarray(_uniform(shape, _word(dropout.seed), dropout.offset) >= p)


def round_at_random(values: Array, dtype: DType, rounding: Stochastic) -> Array:
    """Away from zero where the random number is below the fraction that would be cut off."""
    if dtype in (BOOLEAN, F64) or (values.dtype != np.float64 and not dtype.is_float):
        return values
    values, spacing = values.astype(np.float64), np.ones(())
    if dtype.is_float:
        limits = ml_dtypes.finfo(dtype.scalar)  # type: ignore[no-untyped-call]
        exponent = np.maximum(np.frexp(values)[1] - 1, max(limits.minexp, -126))
        spacing = np.ldexp(1.0, exponent - limits.nmant)
    fraction, whole = np.modf(abs(values) / spacing)
    whole += _uniform(values.shape, ~_word(rounding.seed)) < fraction
    return np.asarray(np.copysign(whole * spacing, values))
