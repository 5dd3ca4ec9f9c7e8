"""matmul: batches of matrix products, with NumPy's rules for broadcasting and for vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from primforge.core.dtypes import F32, F64, S32, S64, U64, DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import Expr, where
from primforge.ir.stage import (
    Contraction,
    ContractionMaths,
    Packable,
    Plan,
    Side,
    WindowProduct,
    Write,
    operand,
    reduced,
)
from primforge.maths.arithmetic import Arithmetic
from primforge.maths.conversions import convert
from primforge.maths.integers import corners, narrowest
from primforge.ops.building import Builder, Context, View, temporary_like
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


def accumulator_of(tensors: Outlines, real: DType) -> DType:
    """What a sum most likely has, going by the types of its two sides alone."""
    source, weights = tensors["src"].dtype, tensors["weights"].dtype
    if source.is_float or weights.is_float:
        return real
    return S32 if max(source.bits, weights.bits) <= 8 else S64


def packable_weights(
    tensors: Outlines, real: DType, columns: int, depth: tuple[int, ...]
) -> dict[str, Packable]:
    source, weights = tensors["src"], tensors["weights"]
    run, factors = 0, []
    for name in ("weights_scale", "weights_zero_point"):
        sizes = (1,) * len(weights.shape) + (tensors[name].shape if name in tensors else ())
        groups, size = sizes[depth[-1] - len(weights.shape)], weights.shape[depth[-1]]
        if isinstance(groups, int) and isinstance(size, int) and groups > 1:
            run = math.gcd(run, size // groups)
            sizes = tensors[name].shape
            factors += [name] * (len(sizes) == len(weights.shape) and sizes[columns] != 1)
    accumulator = real if run and "weights_scale" in tensors else accumulator_of(tensors, real)
    role = Packable(columns, depth, accumulator, source.dtype, run)
    # Factors that change along the depth are read in step with the weights, so they lie alike.
    return {"weights": role, **dict.fromkeys(factors, role._replace(run=1))}


def _side(
    builder: Builder, name: str, view: View, steady: Sequence[int]
) -> tuple[Side, Expr | None]:
    """What to multiply, and the scale that can wait for the sum if it is `steady` along these."""
    stored = builder.read(name, view)
    scale, zero_point = builder.quantization(name, view)
    if scale is not None and not builder.accesses[scale.attribute].layout.is_steady(steady):
        return Side(stored, zero_point, scale), None
    return Side(stored, zero_point), scale


def accumulator(
    left: Expr, right: Expr, terms: int, arithmetic: Arithmetic, *, is_scaled: bool = False
) -> tuple[DType, bool]:
    """The type of a sum of products, and whether it leaves the sum's sign in doubt."""
    if left.dtype.is_float or right.dtype.is_float:
        return arithmetic.real, False
    extremes = corners(lambda first, second: first * second * terms, left, right)
    low, high = min(extremes), max(extremes)
    if is_scaled and not narrowest(low, high):
        return F64, False  # It need not be exact, and so must not wrap.
    unsigned = low >= 0 or (arithmetic.result is U64 and U64 in (left.dtype, right.dtype))
    dtype = narrowest(low, high) or (U64 if unsigned else S64)
    return dtype, dtype is U64 and low < 0


def finish_with_sign(finish: Callable[[Expr], Write], total: Expr, rough: Expr) -> Write:
    """64 bits cannot tell a negative sum from a huge one, but a `rough` sum in floats can."""
    write, negative = finish(total), (rough < 2.0**62) & (total.cast(S64) < 0)
    choices = (convert(each.value, U64) for each in (finish(total.cast(S64)), write))
    return write._replace(value=where(negative, *choices))


def product_plan(
    label: str,
    context: Context,
    shape: Sequence[int],
    source: View,
    weights: View,
    result: View,
    *,
    summed: int = -1,
    stage: Callable[..., Contraction | WindowProduct] = Contraction,
) -> Plan:
    """Each view takes its tensor to the axes of `shape`, of which those from `summed` on go."""
    builder = Builder(context, shape)
    arithmetic = builder.arithmetic
    depth = range(len(shape))[summed:]
    # A source that is read through windows has axes of its own, which the result lacks.
    own = depth if stage is Contraction else range(1, depth.start)
    left_side, left_scale = _side(builder, "src", source, own)
    right_side, right_scale = _side(builder, "weights", weights, depth)
    sides = left_side, right_side
    left, right = (
        arithmetic.dequantize(each.stored, each.scale, each.zero_point) for each in sides
    )
    stages: list[Contraction | WindowProduct] = []
    temporaries: dict[str, int] = {}

    def add_stage(label: str, dtype: DType, write: Write) -> None:
        maths = ContractionMaths(
            left.cast(dtype), right.cast(dtype), (write,), sides, context.may_round,
            context.may_use_tf32,
        )  # fmt: skip
        stages.append(stage(label, builder.shape, builder.accesses, builder.scalars, maths))

    scale = left_scale
    if right_scale is not None:
        scale = arithmetic.scale_and_shift(right_scale, left_scale, None)
    bias = builder.optional("bias", result, "dst")

    def finish(total: Expr) -> Write:
        return builder.finish(builder.closing().scale_and_shift(total, scale, bias), result)

    dtype, needs_sign = accumulator(
        left, right, math.prod(shape[summed:]), arithmetic, is_scaled=scale is not None
    )
    if needs_sign:
        rough, temporaries = temporary_like("signs", context.shape("dst"), F32)
        name = builder.add(rough, result)
        add_stage(f"{label}, signs", F64, Write(name, reduced(0, F64)))
        write = finish_with_sign(finish, reduced(0, dtype), operand(name, F32))
    else:
        write = finish(reduced(0, dtype))
    add_stage(label, dtype, write)
    return Plan(tuple(stages), temporaries)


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

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        rank = len(tensors["weights"].shape)
        return packable_weights(tensors, real, rank - 1, (rank - 2,)) if rank > 1 else {}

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
        return product_plan(self.name, context, shape, source, weights, output)
