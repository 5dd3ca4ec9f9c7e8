"""Draw the results of race.py: a dot for every case, on a scale where half and double look alike.

Give one JSON file for each number of threads. They must come from the same machine and options.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

Run = Mapping[str, Any]

_COLOURS = ("#0b62a4", "#d9730d", "#3d8b5f", "#8a4fb0")
_MARKERS = "oDs^"
_INK, _FAINT = "#22272e", "#e3e6ea"
_ROW_INCHES = 0.175
_TITLE_ROWS = 2.5
_RIGHT_EDGE = 8.0
"""A larger ratio says more of oneDNN's reference loops than of us, so it is written, not drawn."""
_SHARED = ("processor", "instruction_set", "onednn", "schedules", "sizes", "shapes", "seed")


def _threads(run: Run) -> str:
    return f"{run['threads']} thread{'' if run['threads'] == 1 else 's'}"


def _labels(runs: Sequence[Run]) -> dict[str, list[str]]:
    labels: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, suite in run["suites"].items():
            labels.setdefault(name, {}).update((case["label"], None) for case in suite["cases"])
    return {name: list(found) for name, found in labels.items()}


def _draw_suite(axes: Axes, name: str, labels: Sequence[str], runs: Sequence[Run]) -> None:
    means = []
    for index, run in enumerate(runs):
        if not (suite := run["suites"].get(name)):
            continue
        means.append(f"{suite['mean']:.2f}x on {_threads(run)}")
        style = {"color": _COLOURS[index], "markersize": 4.2, "clip_on": False, "zorder": 3}
        for case in suite["cases"]:
            row, ratio = labels.index(case["label"]), case["ratio"]
            height = row + 0.24 * (index - (len(runs) - 1) / 2)
            marker = _MARKERS[index] if ratio <= _RIGHT_EDGE else ">"
            hollow = {"markerfacecolor": "white"} if case["other_implementation"] == "numpy" else {}
            axes.plot(min(ratio, _RIGHT_EDGE), height, marker, **style, **hollow)
            if ratio > _RIGHT_EDGE:
                place = {"xytext": (6 + 17 * index, 0), "textcoords": "offset points"}
                text = {"color": _COLOURS[index], "va": "center", "fontsize": 7}
                axes.annotate(f"{ratio:.0f}", (_RIGHT_EDGE, row), **place, **text)
    axes.set_title(f"{name}: {', '.join(means)}", loc="right", fontsize=9, fontweight="bold", pad=4)
    axes.set_yticks(range(len(labels)), [text.removeprefix(name) for text in labels], fontsize=7.5)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def _draw_scale(axes: Axes, least: float) -> None:
    left = min(0.6, least * 0.9)
    ticks = [tick for tick in (0.03, 0.06, 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 8) if tick >= left]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=7.5)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(left, _RIGHT_EDGE)
    axes.axvspan(left, 1, color="#fbeeee", linewidth=0, zorder=0)
    axes.axvline(1, color=_INK, linewidth=1, zorder=2)
    axes.grid(color=_FAINT, linewidth=0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _columns(labels: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """The suites in order, in two columns of about the same height."""
    names = list(labels)

    def height(column: Sequence[str]) -> float:
        return sum(len(labels[name]) + _TITLE_ROWS for name in column)

    splits = [(names[:cut], names[cut:]) for cut in range(len(names), 0, -1)]
    return [column for column in min(splits, key=lambda pair: max(map(height, pair))) if column]


def draw(runs: Sequence[Run]) -> Figure:
    labels, first = _labels(runs), runs[0]
    columns = _columns(labels)
    rows = max(sum(len(labels[name]) + _TITLE_ROWS for name in column) for column in columns)
    figure = Figure(figsize=(10.5, rows * _ROW_INCHES + 1.3), layout="constrained")
    ratios = [c["ratio"] for run in runs for s in run["suites"].values() for c in s["cases"]]
    for part, column in zip(
        figure.subfigures(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        heights = [len(labels[name]) for name in column]
        panels = part.subplots(len(column), squeeze=False, height_ratios=heights)[:, 0]
        for axes, name in zip(panels, column, strict=True):
            _draw_suite(axes, name, labels[name], runs)
            _draw_scale(axes, min(ratios))

    notes = {
        "runtime": ", run-time sizes",
        "other": ", random shapes",
        "general": ", general schedules",
    }
    extras = "".join(notes.get(first[key], "") for key in ("sizes", "shapes", "schedules"))
    figure.suptitle(
        f"primforge's speed as a multiple of oneDNN {first['onednn']}'s (above 1 we are faster)"
        f"\n{first['processor']}, {first['instruction_set']}{extras}",
        fontsize=10.5,
    )
    keys = [
        Line2D([], [], color=colour, marker=marker, markersize=5, linestyle="", label=_threads(run))
        for run, colour, marker in zip(runs, _COLOURS, _MARKERS, strict=False)
    ]
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=len(runs),
        frameon=False,
        title=f"Titles give geometric means, each case capped at {first['cap']:g}. "
        "A hollow mark is against NumPy, where that beat oneDNN.",
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files from race.py --json")
    parser.add_argument("--output", type=Path, default=Path("docs/race.svg"), help=".svg or .png")
    options = parser.parse_args()
    try:
        runs = [json.loads(path.read_text()) for path in options.results]
    except (OSError, ValueError) as error:
        parser.error(f"{error}. Run the race with --json first.")
    if len(runs) > len(_COLOURS):
        parser.error(f"at most {len(_COLOURS)} files fit in one chart")
    for key in _SHARED:
        if len({run[key] for run in runs}) > 1:
            parser.error(f"the files differ in {key}, so they do not belong in one chart")
    if runs[0]["sizes"] == "compare":
        parser.error("these results compare primforge with itself, not with oneDNN")
    if any(suite["failures"] for run in runs for suite in run["suites"].values()):
        parser.error("some cases failed, and the chart would hide them")
    # A fixed salt and no date, so that the same results give the same file.
    matplotlib.rcParams.update({"svg.hashsalt": "race", "font.size": 8, "text.color": _INK})
    options.output.parent.mkdir(parents=True, exist_ok=True)
    draw(runs).savefig(options.output, dpi=130, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
