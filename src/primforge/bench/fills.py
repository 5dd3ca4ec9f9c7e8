"""The data of a problem: mostly small integers and powers of two, on which arithmetic is exact.

A tensor's values depend on the problem alone, so that the command in a status line gets the same.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable

import numpy as np

from primforge.bench.reference import convert
from primforge.bench.reference.conversion import Array
from primforge.core.dtypes import BOOLEAN, DTYPES, DType

Fill = Callable[[np.random.Generator, int, DType], Array]
"""Draws so many values, which are then rounded to the type."""

# Longer tensors repeat. No stride is a multiple of this prime, so a misplaced read still shows.
_PERIOD = 131_071


def generator_for(name: str, count: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), count])


def draw(fill: Fill, name: str, dtype: str, into: Array) -> None:
    """Write the values' bits to a flat array of unsigned integers."""
    drawn = fill(generator_for(name, into.size), min(into.size, _PERIOD), DTYPES[dtype])
    period = convert(np.asarray(drawn), dtype).view(into.dtype)
    whole = into.size - into.size % _PERIOD
    if whole:
        into[:whole].reshape(-1, _PERIOD)[...] = period
    into[whole:] = period[: into.size - whole]


def has_sign(dtype: DType) -> bool:
    return dtype.kind in ("float", "signed") and dtype.has_sign


def resolution(dtype: str) -> float:
    """Up to what size a result of this type still tells one whole number from the next."""
    row = DTYPES[dtype]
    return float(2 ** (row.mantissa_bits + 1) if row.is_float else row.highest)


def steps(limit: float, step: float = 1, *, density: float = 1, centre: float = 0) -> Fill:
    """Multiples of `step`, or whole ones in an integer type, up to `limit` either side of `centre`.

    Only a share `density` of them may differ from the centre.
    """

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        unit = step if dtype.is_float else max(step, 1)
        most = 1 if dtype is BOOLEAN else int(limit / unit)
        least = -most if has_sign(dtype) else -min(most, max(0, int(centre / unit)))
        values = generator.integers(least, most + 1, count) * unit
        return centre + (values if density >= 1 else values * (generator.random(count) < density))

    return fill


def between(least: int, most: int) -> Fill:
    return lambda generator, count, dtype: generator.integers(least, most + 1, count)


def thinned(others: Fill, zeros: float) -> Fill:
    """With this share of the values set to 0."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        return np.where(generator.random(count) < zeros, 0, others(generator, count, dtype))

    return fill


def with_whole_numbers(others: Fill) -> Fill:
    """With a quarter of the values rounded. Kinks mostly lie there, where a slope takes a side."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        values = others(generator, count, dtype)
        return np.where(generator.random(count) < 0.25, np.rint(values), values)

    return fill


def nonzero(limit: int) -> Fill:
    """For factors and divisors: a 0 would hide the other operand."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        signs = generator.choice([-1, 1], count) if has_sign(dtype) else 1
        return generator.integers(1, limit + 1, count) * signs

    return fill


def positive(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    return generator.integers(1, 129, count) / (16 if dtype.is_float else 1)


def powers(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    return 2.0 ** generator.integers(-2 if dtype.is_float else 0, 3, count)


def slopes(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    """Never 0 or 1: even if it is alone, a slope must tell the two sides of a PReLU apart."""
    return generator.choice([-3, -2, 2, 3, 4] if has_sign(dtype) else [2, 3, 4], count)


def flags(generator: np.random.Generator, count: int, dtype: DType) -> Array:
    return generator.integers(0, 2, count)


def varied(reach: float) -> Fill:
    """With all their digits, and some beyond `reach`: a conversion must round and saturate."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        top = min(reach, math.inf if dtype.is_float else dtype.highest, 2**14)
        values = generator.standard_normal(count) * top ** generator.random(count)
        if not dtype.is_float:
            values = np.where(abs(values) < 1, values * 4, values)
        return values if has_sign(dtype) else abs(values)

    return fill


def factors(length: int) -> Fill:
    """Ones and so few twos that a product of `length` of them fits any type."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        share = min(0.5, 3 / max(1, length))
        return nonzero(1)(generator, count, dtype) * np.where(generator.random(count) < share, 2, 1)

    return fill


def masked_out(others: Fill, length: int) -> Fill:
    """With so many of -inf that about one row in eight, of `length` elements, has nothing else."""

    def fill(generator: np.random.Generator, count: int, dtype: DType) -> Array:
        share = 8 ** (-1 / max(1, length)) if dtype.specials == "ieee" else 0
        return np.where(generator.random(count) < share, -np.inf, others(generator, count, dtype))

    return fill


def constant(value: float) -> Fill:
    return lambda generator, count, dtype: np.full(count, value)


def density_for(terms: float, size: float, room: float, *, cancelling: bool) -> float:
    """What share of a sum's terms, each of about `size`, may be nonzero if it is to fit `room`.

    A sum that saturates its type, or is rounded to far fewer digits, would hide a wrong term.
    """
    ratio = min(room / (2 * size), 2.0**40)
    return min(1.0, max(2.0, ratio**2 if cancelling else ratio) / max(1, terms))


SMALL = steps(4)
FACTORS = nonzero(7)
