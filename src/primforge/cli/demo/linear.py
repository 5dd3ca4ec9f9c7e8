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


def _stored(precision: Precision, weights: Floats) -> tuple[Any, dict[str, Any]]:
    """The weights in their type, and the keywords that give them their meaning."""
    if precision.weights == "f32":
        return weights, {}
    if precision.group is None:
        return pf.reorder(weights, dtype=precision.weights), {}
    quantized = pf.quantize(
        weights,
        precision.weights,
        precision.group,
        symmetric=precision.symmetric,
        scale_dtype=precision.scale_dtype,
    )
    scaling = {"weights_scale": quantized.scale}
    if quantized.zero_point is not None:
        scaling["weights_zero_point"] = quantized.zero_point
    return quantized.dst, scaling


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
        stored, scaling = _stored(precision, weights)
        self._product = pf.InnerProduct(
            pf.Desc((None, depth), precision.activations),
            stored,
            bias,
            post_ops=post_ops,
            fpmath=precision.fpmath,
            engine=engine,
            **scaling,
            **options,
        )
        self._convert = pf.Reorder(
            pf.Desc((None, depth), "f32"), engine=engine, **writing_rows(precision)
        )
        self._takes_f32 = precision.activations == "f32"
        self.weight_bytes = sum(
            self._product.desc(name).nbytes or 0 for name in ("weights", *scaling)
        )

    def of_rows(self, rows: Rows, *operands: pf.Tensor, out: Any) -> None:
        self._product(rows.values, *operands, out=out, **rows.scaling)

    def of_floats(self, floats: pf.Tensor, spare: Rows, *operands: pf.Tensor, out: Any) -> None:
        """`spare` is overwritten with `floats`, if the product takes another type."""
        if self._takes_f32:
            self._product(floats, *operands, out=out)
        else:
            self._convert(floats, out=spare.out)
            self.of_rows(spare, *operands, out=out)
