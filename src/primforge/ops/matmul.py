"""matmul: batches of matrix products, with NumPy's rules for broadcasting and for vectors."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.core.dtypes import F32, S32, S64, U64, DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import Expr
from primforge.ir.stage import Contraction, ContractionMaths, Packable, Plan, reduced
from primforge.maths.integers import corners, narrowest
from primforge.ops.building import Builder, Context, View
from primforge.ops.operation import Operation, Outline, Outlines, row_major, summing_type
from primforge.ops.sizes import Shape, agree, broadcast, check_spreads


def product_outline(shape: Shape, tensors: Outlines) -> dict[str, Outline]:
    if "bias" in tensors:
        check_spreads("bias", tensors["bias"].shape, "the result", shape)
    source, weights = tensors["src"].dtype, tensors["weights"].dtype
    if source.is_float:
        dtype = source if source.bits > 8 else F32
    else:
        dtype = weights if weights.is_integer and weights.bits == 64 > source.bits else source
    return {"dst": Outline(shape, summing_type(dtype), row_major(len(shape)))}


def likely_accumulator(tensors: Outlines, real: DType) -> DType:
    sides = tensors["src"].dtype, tensors["weights"].dtype
    if any(side.is_float for side in sides):
        return real
    return S32 if all(side.bits <= 8 for side in sides) else S64


def _side(builder: Builder, name: str, view: View) -> tuple[Expr, Expr | None]:
    """What to multiply, and the scale that can wait until after the sum."""
    stored = builder.read(name, view)
    scale, zero_point = builder.quantization(name, view)
    if scale is not None:
        depth = builder.accesses[scale.attribute].layout.dimensions[-1]
        if depth.size > 1 and (depth.stride or any(stride for _, stride in depth.blocks)):
            return builder.arithmetic.dequantize(stored, scale, zero_point), None
    return builder.arithmetic.dequantize(stored, None, zero_point), scale


def contraction(
    label: str, context: Context, shape: Sequence[int], source: View, weights: View, result: View
) -> Contraction:
    """Each view takes its tensor to the axes (*batch, rows, columns, depth) of `shape`."""
    builder = Builder(context, shape)
    arithmetic = builder.arithmetic
    (left, left_scale), (right, right_scale) = (
        _side(builder, "src", source),
        _side(builder, "weights", weights),
    )
    if left.dtype.is_float or right.dtype.is_float:
        left, right = arithmetic.to_real(left), arithmetic.to_real(right)
    else:
        extremes = corners(lambda first, second: first * second * shape[-1], left, right)
        low, high = min(extremes), max(extremes)
        unsigned = low >= 0 or arithmetic.result is U64
        dtype = narrowest(low, high) or (U64 if unsigned else S64)
        left, right = left.cast(dtype), right.cast(dtype)
    scale = (
        left_scale
        if right_scale is None
        else arithmetic.scale_and_shift(right_scale, left_scale, None)
    )
    bias = builder.optional("bias", result, "dst")
    value = arithmetic.scale_and_shift(reduced(0, left.dtype), scale, bias)
    maths = ContractionMaths(left, right, (builder.finish(value, result),))
    return Contraction(label, builder.shape, builder.accesses, builder.scalars, maths)


class Matmul(Operation):
    name = "matmul"
    inputs = ("src", "weights", "bias")
    main = ("src", "weights")

    def results(self, parameters: tuple[()], tensors: Outlines) -> dict[str, Outline]:
        source, weights = tensors["src"].shape, tensors["weights"].shape
        given = f"src is {source} and weights is {weights}"
        if not source or not weights:
            raise InvalidArgument(
                f"{given}: each needs at least one axis. To multiply by a number, use binary."
            )
        if not agree(source[-1], weights[-2:][0]):
            which = "first" if len(weights) <= 2 else "second to last"
            raise InvalidArgument(
                f"{given}: src's last size must equal weights' {which}. "
                "If the weights are (out, in), pass weights.T or use inner_product."
            )
        batches = [("src's batch", source[:-2]), ("weights' batch", weights[:-2])]
        shape = (*broadcast(batches), *source[-2:-1], *weights[1:][-1:])
        return product_outline(shape, tensors)

    def packable(self, tensors: Outlines, real: DType) -> dict[str, Packable]:
        rank = len(tensors["weights"].shape)
        role = Packable(rank - 1, (rank - 2,), likely_accumulator(tensors, real))
        return {"weights": role} if rank > 1 else {}

    def plan(self, parameters: tuple[()], context: Context) -> Plan:
        left, right, result = (len(context.shape(name)) for name in ("src", "weights", "dst"))
        has_rows, has_columns = left > 1, right > 1
        batch = result - has_rows - has_columns

        def view(*axes: int | None) -> View:
            return lambda layout: layout.permute(axes)

        source = view(*range(left - 2), left - 2 if has_rows else None, None, left - 1)
        weights = view(
            *range(right - 2), None, *((right - 1, right - 2) if has_columns else (None, 0))
        )
        output = view(
            *range(batch), batch if has_rows else None, result - 1 if has_columns else None, None
        )
        shape = (
            *output(Layout.row_major(context.shape("dst"))).shape[:-1],
            context.shape("src")[-1],
        )
        return Plan((contraction(self.name, context, shape, source, weights, output),), {})
