"""The scales and zero points that a call computes for its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from primforge.bench.reference.conversion import Array, convert, widen
from primforge.bench.reference.estimate import Estimate, extreme, real
from primforge.core.dtypes import E8M0, DType, parse_dtype


@dataclass(frozen=True)
class Dynamic:
    group: int | Sequence[int] | None = None
    symmetric: bool = True
    scale_dtype: str = "f32"

    def extents(self, shape: tuple[int, ...]) -> list[int]:
        given = [-1] * len(shape) if self.group is None else np.atleast_1d(self.group).tolist()
        return [1] * (len(shape) - len(given)) + given


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.scalar).max) if dtype.is_float else dtype.highest  # type: ignore[no-untyped-call]


def _of_groups(choose: np.ufunc, value: Estimate, extents: list[int]) -> Estimate:
    """Zero counts as a member of each."""
    pairs = [
        (1, size) if extent == -1 else (size // extent, extent)
        for size, extent in zip(value.shape, extents, strict=True)
    ]
    split = value.rearranged(lambda each: each.reshape([size for pair in pairs for size in pair]))
    found = extreme(choose, split, tuple(range(1, 2 * len(pairs), 2)), 0.0)
    return found.rearranged(lambda each: each.reshape([count for count, _ in pairs]))


def _scale(extent: Estimate, quotient: Estimate, reach: float, dtype: DType) -> Estimate:
    work = extent.work
    if dtype is E8M0:

        def power(each: Array) -> Array:
            exponent = np.floor(np.log2(np.maximum(each, 0))) - np.floor(np.log2(float(reach)))
            return np.asarray(2.0 ** np.clip(exponent, -127, 127))

        return real(power, extent, ulps=0)
    least = max(
        float(ml_dtypes.finfo(dtype.scalar).smallest_subnormal),  # type: ignore[no-untyped-call]
        float(np.finfo(work.numpy).smallest_normal),
    )

    def stored(whole: Array, share: Array) -> Array:
        clipped = np.clip(share, least, min(largest(dtype), largest(work)))
        return widen(convert(np.where(whole == 0, 1.0, clipped), dtype))

    scale = real(stored, extent, quotient, ulps=0)
    maybe_zero = (extent.error > 0) & (extent.values <= extent.error)
    return Estimate(scale.values, np.where(maybe_zero, np.inf, scale.error), work)


def factors(value: Estimate, dtype: DType, dynamic: Dynamic) -> dict[str, Estimate]:
    extents, scale_type = dynamic.extents(value.shape), parse_dtype(dynamic.scale_dtype)
    if dynamic.symmetric:
        middle = 2 ** (dtype.bits - 1) if dtype.kind == "unsigned" else 0
        peak = _of_groups(np.maximum, real(abs, value, ulps=0), extents)
        reach = float(largest(dtype) - middle)
        scale = _scale(peak, peak / reach, reach, scale_type)
        shift = Estimate.of(np.full(scale.shape, float(middle)), value.work)
        return {"scale": scale, "zero_point": shift} if middle else {"scale": scale}
    low, high = (_of_groups(each, value, extents) for each in (np.minimum, np.maximum))
    reach = float(dtype.highest - dtype.lowest)
    extent = high - low
    # Halving is exact, and keeps a range that is wider than the work's type finite.
    factor = Estimate.of(np.where(np.isinf(extent.values), 0.5, 1.0), value.work)
    quotient = (high * factor - low * factor) / reach / factor
    scale = _scale(extent, quotient, reach, scale_type)
    shift = real(
        lambda each: np.where(
            np.isnan(each), 0, np.clip(np.rint(each), dtype.lowest, dtype.highest)
        ),
        low / scale * -1.0 + float(dtype.lowest),
        ulps=0,
    )
    return {"scale": scale, "zero_point": shift}
