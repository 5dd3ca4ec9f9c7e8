"""What each `--dtype` means for the linear layers. All else in the encoder stays f32."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    weights: str
    activations: str
    """The type of the rows that enter a product. Integers are quantized by row, at run time."""
    summary: str
    group: int | None = None
    """How many weights along the depth share a scale: -1 for all, and None if there are none."""
    symmetric: bool = True
    scale_dtype: str = "f32"
    fpmath: str = "strict"


F32 = Precision("f32", "f32", "f32 weights and activations")

PRECISIONS = {
    each.weights: each
    for each in (
        F32,
        Precision("bf16", "bf16", "bf16 weights and activations"),
        # GELU's results are nearly all positive, so a zero point gains them a bit.
        Precision(
            "s8",
            "u8",
            "s8 weights with a scale for each output, and u8 activations quantized by row",
            group=-1,
        ),
        # With only 16 levels, zero points are worth their room. With them and with many rows,
        # decoding for the bf16 instruction is quicker than summing each group in integers.
        Precision(
            "s4",
            "bf16",
            "s4 weights with a scale and a zero point for each 32, and bf16 activations",
            group=32,
            symmetric=False,
            scale_dtype="f16",
            fpmath="bf16",
        ),
    )
}
