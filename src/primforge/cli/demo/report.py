"""What the demo prints."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console

from primforge.cli.demo.model import Floats, Model
from primforge.cli.demo.precision import Precision
from primforge.cli.demo.timing import Comparison, Step
from primforge.cli.terminal import counted, size, table

_LONGEST_SHOWN = 200


def shown(text: str) -> str:
    """One short line, without the control characters that a terminal would obey."""
    line = "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))
    return line[:_LONGEST_SHOWN] + "..." if len(line) > _LONGEST_SHOWN else line or "(empty)"


def model(console: Console, loaded: Model, texts: Sequence[list[int]]) -> None:
    longest = loaded.sizes.longest_text
    parameters = sum(array.size for array in loaded.weights.values())
    tokens = sum(min(len(text), longest) for text in texts)
    extent = f"{counted(loaded.sizes.layers, 'layer')}, {parameters / 1e6:.1f}M weights"
    console.print(f"Model: {loaded.name} ({extent})", soft_wrap=True)
    console.print(f"Input: {counted(len(texts), 'text')}, {counted(tokens, 'token')}")
    if too_long := sum(len(text) > longest for text in texts):
        console.print(f"Cut to the model's limit of {longest} tokens: {counted(too_long, 'text')}.")


def ranking(console: Console, query: str, sentences: Sequence[str], cosines: Floats) -> None:
    rows = table("Cosine", "Sentence", numeric=["Cosine"])
    for cosine, sentence in sorted(zip(cosines, sentences, strict=True), key=lambda row: -row[0]):
        rows.add_row(f"{cosine:.3f}", shown(sentence))
    console.print(f"Query: {shown(query)}\n")
    console.print(rows)
    console.print()


def figures(ours: float, baseline: float) -> tuple[str, ...]:
    return f"{ours * 1e3:.2f}", f"{baseline * 1e3:.2f}", f"{baseline / ours:.2f}x"


def _steps(console: Console, comparison: Comparison, our_name: str, baseline_name: str) -> None:
    ours, baseline = comparison.ours, comparison.baseline
    headers = (f"{our_name} ms", f"{baseline_name} ms", "Speed-up")
    rows = table("Primitive", *headers, numeric=headers)
    for step in Step:
        rows.add_row(step.value, *figures(ours.steps[step], baseline.steps[step]))
    rows.add_row("whole model", *figures(ours.whole, baseline.whole), style="bold")
    console.print(rows)


def _first_run(seconds: float) -> str:
    return (
        f"Our first pass took {seconds:.1f} s with packing and compiling; compiled kernels are "
        "kept on disk for the next run."
    )


def conditions(console: Console, comparison: Comparison, caveat: str, first_seconds: float) -> None:
    """Of a comparison with NumPy. `caveat` is what else slows it."""
    threads = counted(comparison.threads, "thread")
    threads += " each" if comparison.same_threads else " for us and NumPy's default for it"
    if comparison.device:
        threads = f"ours on {comparison.device}, waiting for it after each step"
    console.print(
        f"\nMedians of warm f32 passes, {threads}. NumPy threads only its matrix products, and "
        f"{caveat}. {_first_run(first_seconds)}"
    )


def times(console: Console, comparison: Comparison, first_run_seconds: float) -> None:
    _steps(console, comparison, "primforge", "NumPy")
    conditions(console, comparison, "has no erf, so its GELU is a polynomial", first_run_seconds)


def narrowing(
    console: Console, precision: Precision, cosines: Floats, weight_bytes: int, f32_bytes: int
) -> None:
    """What a narrow type costs in accuracy, and saves in memory."""
    console.print(f"Linear layers: {precision.summary}.")
    console.print(
        f"Cosine to the f32 embeddings: {cosines.mean():.5f} on average, "
        f"{cosines.min():.5f} at worst."
    )
    console.print(
        f"Weight memory: {size(weight_bytes)} in the linear layers, as packed, scales included, "
        f"against {size(f32_bytes)} in f32 ({f32_bytes / weight_bytes:.2f}x).\n"
    )


def narrow_times(
    console: Console, precision: Precision, comparison: Comparison, first_run_seconds: float
) -> None:
    _steps(console, comparison, precision.weights, "f32")
    where = counted(comparison.threads, "thread")
    if comparison.device:
        where = f"{comparison.device}, waiting for it after each step"
    console.print(
        f"\nMedians of warm passes, both in primforge on {where}. A linear layer's time includes "
        f"converting its activations; the other steps are f32. {_first_run(first_run_seconds)}"
    )
