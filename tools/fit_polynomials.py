"""Fit the polynomials of the elementary functions, and write `maths/coefficients.py`.

Run `python tools/fit_polynomials.py`; it needs mpmath. Each fit minimises the largest weighted
error on a grid. Coefficients are rounded to their type one at a time, lowest power first, and the
rest are fitted again, so that they make up for the rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 80
OUTPUT = Path(__file__).parents[1] / "src/primforge/maths/coefficients.py"
TYPES = {"F32": np.float32, "F64": np.float64}
GRID_POINTS = 200
REWEIGHTINGS = 150

# Range reduction rounds, so a reduced argument may lie a little outside its ideal interval.
HALF_LOG_TWO = mp.log(2) / 2 * 1.0002
LOG_RATIO = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * 1.0002


@dataclass(frozen=True)
class Fit:
    """A polynomial p that makes `weight(x) * (p(x) - function(x))` small over `interval`."""

    name: str
    meaning: str
    function: Callable
    weight: Callable
    interval: tuple
    terms: dict[str, int]
    """The number of coefficients for each type."""
    denominator_degree: int = 0
    """Makes p a ratio. The denominator's coefficients after its constant 1 come last."""


def tail_ratio(x):
    return mp.erfc(x / mp.sqrt(2)) / 2 * mp.exp(x * x / 2)


def atanh_series(square):
    return (2 * mp.atanh(mp.sqrt(square)) / mp.sqrt(square) - 2) / square


def scaled_normal_tail(ratio):
    x = 4 * (1 + ratio) / (1 - ratio)
    return tail_ratio(x) * (x + 4)


FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r p(r), for |r| <= log(2) / 2.",
        lambda r: mp.expm1(r) / r,
        # The last place of a result below 1 is half as large.
        lambda r: abs(r) * (2 if r < 0 else 1),
        (-HALF_LOG_TWO, HALF_LOG_TWO),
        {"F32": 5, "F64": 11},
    ),
    Fit(
        "EXP2",
        "2^r = 1 + r p(r), for |r| <= 1 / 2.",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        (-0.5001, 0.5001),
        {"F32": 5, "F64": 11},
    ),
    Fit(
        "EXPM1",
        "exp(r) - 1 = r + r^2 p(r), for |r| <= log(2) / 2.",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        (-HALF_LOG_TWO, HALF_LOG_TWO),
        {"F32": 5, "F64": 10},
    ),
    Fit(
        "TANH",
        "tanh(r) = r + r^3 p(r^2), for |r| <= log(2) / 4.",
        lambda square: (mp.tanh(mp.sqrt(square)) / mp.sqrt(square) - 1) / square,
        lambda square: square,
        (0, (HALF_LOG_TWO / 2) ** 2),
        {"F32": 2, "F64": 6},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 s + s^3 p(s^2), for a ratio between sqrt(1 / 2) and sqrt(2).",
        atanh_series,
        lambda square: square / 2,
        (0, LOG_RATIO**2),
        {"F32": 3, "F64": 7},
    ),
    Fit(
        "LOG_TO_TWO",
        "The same, for a ratio between 1 and 2.",
        atanh_series,
        lambda square: square / 2,
        (0, mp.mpf(1) / 9),
        {"F32": 4, "F64": 10},
    ),
    Fit(
        "LOG_EXTENDED",
        "log((1 + s) / (1 - s)) = 2 s + 2 s^3 / 3 + s^5 p(s^2): as LOG, to ten more bits.",
        lambda square: (atanh_series(square) - mp.mpf(2) / 3) / square,
        lambda square: square**2 / 2,
        (0, LOG_RATIO**2),
        {"F32": 3, "F64": 7},
    ),
    Fit(
        "ERF",
        "erf(x) = x + x p(x^2), for |x| <= 1.",
        lambda square: mp.erf(mp.sqrt(square)) / mp.sqrt(square) - 1,
        lambda square: mp.sqrt(square) / mp.erf(mp.sqrt(square)),
        (0, 1),
        {"F32": 7, "F64": 13},
    ),
    Fit(
        "NORMAL_TAIL_RATIO",
        "erfc(x / sqrt(2)) / 2 = exp(-x^2 / 2) (c0 + ... c3 x^3) / (1 + c4 x + ... c7 x^4).",
        tail_ratio,
        # The rounding of x^2 / 2 costs more as x grows, so the fit may be looser there.
        lambda x: 1 / tail_ratio(x) / (1 + x * x),
        (0, 13.3),
        {"F32": 8},
        denominator_degree=4,
    ),
    Fit(
        "NORMAL_TAIL_SCALED",
        "erfc(x / sqrt(2)) / 2 = exp(-x^2 / 2) p((x - 4) / (x + 4)) / (x + 4), for 0 <= x <= 40.",
        scaled_normal_tail,
        lambda ratio: 1 / scaled_normal_tail(ratio),
        (-1, mp.mpf(36) / 44),
        {"F64": 23},
    ),
]


def minimax(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, with weight moving to the points of largest error."""
    orthogonal, triangle = np.linalg.qr(basis)
    emphasis = np.ones(len(wanted))
    for _ in range(REWEIGHTINGS):
        weighted = orthogonal.T * emphasis
        solution = np.linalg.solve(weighted @ orthogonal, weighted @ wanted)
        emphasis *= abs(orthogonal @ solution - wanted)
        emphasis = emphasis / emphasis.max() + 1e-12
    return np.linalg.solve(triangle, solution)


def solve(fit: Fit, type_name: str) -> tuple[list[float], float]:
    """The coefficients, lowest power first, and the largest weighted error."""
    low, high = map(mp.mpf, fit.interval)
    angles = [mp.pi * (index + 0.5) / GRID_POINTS for index in range(GRID_POINTS)]
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    terms = fit.terms[type_name]
    split = terms - fit.denominator_degree
    exponents = [*range(split), *range(1, fit.denominator_degree + 1)]
    powers = np.array([[x**exponent for exponent in exponents] for x in grid])
    values = np.array([fit.function(x) for x in grid])
    weights = np.array([fit.weight(x) for x in grid])
    # numerator - function * denominator is linear in all the coefficients.
    basis = np.hstack([powers[:, :split], -values[:, None] * powers[:, split:]])
    coefficients = np.array([mp.mpf(0)] * terms)

    def linearised() -> tuple[np.ndarray, np.ndarray]:
        scale = weights / (1 + powers[:, split:] @ coefficients[split:])
        residual = scale * (values - basis @ coefficients)
        return scale.astype(float)[:, None] * basis.astype(float), residual.astype(float)

    # The solver works in doubles, on a residual that is exact: repeating it gains the last bits.
    for first in [0, 0, 0, *range(terms)]:
        columns, residual = linearised()
        coefficients[first:] += minimax(columns[:, first:], residual)
        coefficients[first] = mp.mpf(float(TYPES[type_name](float(coefficients[first]))))
    return list(map(float, coefficients)), abs(linearised()[1]).max()


def module_text() -> str:
    lines = [
        '"""Polynomial coefficients, lowest power first. Written by tools/fit_polynomials.py."""',
        "",
        "from primforge.core.dtypes import F32, F64",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.meaning}", f"{fit.name} = {{"]
        for type_name in fit.terms:
            coefficients, error = solve(fit, type_name)
            lines.append(f"    {type_name}: [  # The weighted error is {error:.1e}.")
            lines += [f"        {coefficient!r}," for coefficient in coefficients]
            lines.append("    ],")
        lines.append("}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(module_text())
