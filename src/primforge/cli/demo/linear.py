"""A linear layer in any precision, and the rows of activations that it multiplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import primforge as pf
from primforge.cli.demo.model import Floats
from primforge.cli.demo.precision import Precision

_BY_ROW = pf.Dynamic(-1, symmetric=False)


def _is_quantized(precision: Precision) -> bool:
    return precision.activations == "u8"


def _row_scaling(precision: Precision, rows: int | None) -> dict[str, pf.Desc]:
    """What gives the stored activations their meaning, by its field in a result."""
    if not _is_quantized(precision):
        return {}
    return {
        "scale": pf.Desc((rows, 1), "f32"),
        "zero_point": pf.Desc((rows, 1), precision.activations),
    }


def _as_source(scaling: dict[str, Any]) -> dict[str, Any]:
    return {f"src_{field}": value for field, value in scaling.items()}


def writing_rows(precision: Precision) -> dict[str, Any]:
    """The keywords with which any primitive gives its result as `Rows`."""
    scale = _BY_ROW if _is_quantized(precision) else None
    return {"dtype": precision.activations, "dst_scale": scale}


class Rows:
    """Memory for activations in the form that a product takes."""

    def __init__(self, precision: Precision, rows: int, width: int, engine: pf.Engine) -> None:
        self.values = pf.Tensor(pf.Desc((rows, width), precision.activations), engine=engine)
        scaling = {
            field: pf.Tensor(desc, engine=engine)
            for field, desc in _row_scaling(precision, rows).items()
        }
        self.out = {"dst": self.values, **scaling} if scaling else self.values
        self.scaling = _as_source(scaling)


class Linear:
    """Its weights are (outputs, inputs). They are narrowed and packed once, here."""

    def __init__(
        self,
        precision: Precision,
        weights: Floats,
        bias: Floats,
        engine: pf.Engine,
        post_ops: Sequence[pf.post.Step] = (),
        gives_rows: bool = False,
    ) -> None:
        depth = weights.shape[1]
        options = _as_source(_row_scaling(precision, None))
        options |= writing_rows(precision) if gives_rows else {"dtype": "f32"}
        scale_bytes = 0
        if precision.group:
            quantized = pf.quantize(
                weights, precision.weights, precision.group, scale_dtype=precision.scale_dtype
            )
            weights, options["weights_scale"] = quantized.dst, quantized.scale
            scale_bytes = quantized.scale.nbytes
        elif precision.weights != "f32":
            weights = pf.reorder(weights, dtype=precision.weights)
        self._product = pf.InnerProduct(
            pf.Desc((None, depth), precision.activations),
            weights,
            bias,
            post_ops=post_ops,
            fpmath=precision.fpmath,
            engine=engine,
            **options,
        )
        self._convert = pf.Reorder(
            pf.Desc((None, depth), "f32"), engine=engine, **writing_rows(precision)
        )
        self._takes_f32 = precision.activations == "f32"
        self.weight_bytes = (self._product.desc("weights").nbytes or 0) + scale_bytes

    def of_rows(self, rows: Rows, *operands: pf.Tensor, out: Any) -> None:
        self._product(rows.values, *operands, out=out, **rows.scaling)

    def of_floats(self, floats: pf.Tensor, spare: Rows, *operands: pf.Tensor, out: Any) -> None:
        """`spare` is overwritten with `floats`, if the product takes another type."""
        if self._takes_f32:
            self._product(floats, *operands, out=out)
        else:
            self._convert(floats, out=spare.out)
            self.of_rows(spare, *operands, out=out)
