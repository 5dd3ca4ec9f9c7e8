"""Quantization, and products of quantized tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primforge.core.dtypes import F8_E4M3, F8_E5M2, F32, U4, U8, DType
from primforge.core.errors import Unsupported
from primforge.ir.expr import Expr, greater, lesser, round_even, where
from primforge.onnx.operators.axes import one_axis, replaced
from primforge.onnx.operators.casts import converted, to_eight_bits
from primforge.onnx.operators.elementwise import number
from primforge.onnx.operators.windows import Sizes, geometry, kernel_of
from primforge.onnx.table import operator
from primforge.onnx.tensors import dtype_of, element_type
from primforge.onnx.walk import Tensor, Walk
from primforge.ops.formula import Frame


def _repeat_blocks(frame: Frame, axis: int, block: int) -> Expr:
    return frame.along(0, axis, frame.position(axis) // frame.number(block))


def _placed(walk: Walk, factor: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped as our primitives take it."""
    if factor is None:
        return None
    if math.prod(factor.shape) == 1:
        return walk.reshape(factor, ())
    axis = one_axis(axis, len(x.shape))
    size = x.shape[axis]
    expected = replaced(x.shape, axis, -(-size // block)) if block else (size,)
    if factor.shape != expected:
        raise ValueError(f"its scale and zero point must have the shape {expected}")
    if not block:
        return walk.reshape(factor, replaced([1] * len(x.shape), axis, size))
    if size % block == 0:
        return factor
    return walk.formula(_repeat_blocks, [factor], x.shape, dtype_of(factor), axis, block)


def _given(**factors: Tensor) -> dict[str, Any]:
    """Without those that are absent, nor zero points that are known to be 0."""
    return {
        name: each
        for name, each in factors.items()
        if each is not None
        and not (name.endswith("point") and isinstance(each, np.ndarray) and not each.any())
    }


@operator("DequantizeLinear")
def dequantize(
    walk: Walk,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else dtype_of(scale)
    factors = _given(src_scale=scale, src_zero_point=zero_point)
    placed = {name: _placed(walk, each, x, axis, block_size) for name, each in factors.items()}
    return walk.graph.reorder(x, dtype=dtype.name, **placed)


def _stored(walk: Walk, real: Tensor, dtype: DType, saturate: int = 1) -> Tensor:
    key = ("to eight bits", dtype.name, saturate)
    return walk.map(key, lambda x: to_eight_bits(x, dtype, saturate), real, dtype=dtype)


@operator("QuantizeLinear")
def quantize(
    walk: Walk,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else U8
    dtype = dtype if zero_point is None else dtype_of(zero_point)
    factors = _given(dst_scale=scale, dst_zero_point=zero_point)
    placed = {name: _placed(walk, each, x, axis, block_size) for name, each in factors.items()}
    division = element_type(precision) if precision else dtype_of(scale)
    if division.is_float and division.bits == 16:
        x = walk.graph.reorder(x, dtype=division.name, dst_scale=placed.pop("dst_scale"))
    if dtype in (F8_E4M3, F8_E5M2):
        return _stored(walk, walk.graph.reorder(x, dtype="f32", **placed), dtype, saturate)
    if dtype.is_integer and "dst_zero_point" in placed:
        # ONNX rounds before it adds the zero point, which moves a tie if that is odd.
        zero_point = placed.pop("dst_zero_point")
        if not isinstance(zero_point, np.ndarray) or (zero_point & 1).any():
            real = walk.graph.eltwise(walk.graph.reorder(x, dtype="f32", **placed), "round")
            return walk.graph.reorder(real, dtype=dtype.name, dst_zero_point=zero_point)
        placed["dst_zero_point"] = zero_point
    return walk.graph.reorder(x, dtype=dtype.name, **placed)


def _dynamic_scale(low: Expr, high: Expr) -> Expr:
    extent = greater(high, 0) - lesser(low, 0)
    return where(extent == 0, 1, extent / U8.highest)


def _dynamic_zero_point(low: Expr, scale: Expr) -> Expr:
    return -lesser(low, 0) / scale


def _quantized(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return round_even(x / scale) + zero_point.cast(F32)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(walk: Walk, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = walk.graph.reduction(x, "min"), walk.graph.reduction(x, "max")
    scale = walk.map("dynamic scale", _dynamic_scale, low, high)
    zero_point = walk.map("dynamic zero point", _dynamic_zero_point, low, scale, dtype=U8)
    return walk.map("quantize", _quantized, x, scale, zero_point, dtype=U8), scale, zero_point


def _by_row(walk: Walk, factor: Tensor) -> Tensor:
    is_line = factor is not None and len(factor.shape) == 1
    return (
        walk.reshape(factor, (*factor.shape, 1) if factor.shape != (1,) else ())
        if is_line
        else factor
    )


@operator("MatMulInteger")
def integer_matmul(
    walk: Walk, left: Tensor, right: Tensor, left_zero: Tensor = None, right_zero: Tensor = None
) -> Tensor:
    zero_points = _given(src_zero_point=_by_row(walk, left_zero), weights_zero_point=right_zero)
    return walk.graph.matmul(left, right, dtype="s32", **zero_points)


def _requantized(walk: Walk, real: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    factors = [walk.reshape(each, ()) for each in (scale, zero_point)]
    return quantize(walk, real, converted(walk, factors[0], F32), factors[1])


@operator("QLinearMatMul")
def quantized_matmul(walk: Walk, *inputs: Tensor) -> Tensor:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero_point = inputs
    factors = _given(
        src_scale=_by_row(walk, left_scale),
        src_zero_point=_by_row(walk, left_zero),
        weights_scale=right_scale,
        weights_zero_point=right_zero,
    )
    real = walk.graph.matmul(left, right, dtype="f32", **factors)
    return _requantized(walk, real, scale, zero_point)


@operator("ConvInteger", "QLinearConv")
def quantized_convolution(
    walk: Walk,
    *inputs: Tensor,
    auto_pad: str,
    group: int,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    x_scale = weights_scale = bias = None
    if walk.node.kind == "ConvInteger":
        x, weights, x_zero, weights_zero = (*inputs, None, None)[:4]
    else:
        x, x_scale, x_zero, weights, weights_scale, weights_zero = inputs[:6]
        if len(inputs) > 8 and inputs[8] is not None:
            unit = walk.graph.binary(walk.reshape(x_scale, ()), weights_scale, "mul")
            bias = walk.graph.reorder(inputs[8], dtype="f32", src_scale=unit)
    options = geometry(x, kernel_of(weights, kernel_shape), strides, dilations, pads, auto_pad)
    for name, each in _given(src_scale=x_scale, src_zero_point=x_zero).items():
        options[name] = walk.reshape(each, ())
    for name, each in _given(weights_scale=weights_scale, weights_zero_point=weights_zero).items():
        options[name] = _placed(walk, each, weights, 0)
    dtype = "s32" if x_scale is None else "f32"
    result = walk.graph.convolution(x, weights, bias, groups=group, dtype=dtype, **options)
    return result if x_scale is None else _requantized(walk, result, *inputs[6:8])


def _unpack(frame: Frame, bits: int) -> Expr:
    """Rows of codes that share their bytes, low bits first, as columns."""
    at, count = frame.position(0), 8 // bits
    byte = frame.read(0, [1, at >> count.bit_length() - 1])
    return byte >> ((at & count - 1) * bits).cast(U8) & (1 << bits) - 1


def _unpacked(walk: Walk, codes: Tensor, bits: int, rows: int, columns: int) -> Tensor:
    length = math.prod(codes.shape) // columns
    if length * 8 < rows * bits:
        raise ValueError(f"{codes.shape} holds too few codes")
    source = walk.reshape(codes, (columns, length))
    return walk.formula(_unpack, [source], (rows, columns), U8 if bits == 8 else U4, bits)


@operator("MatMulNBits", domain="com.microsoft", limits="2, 4 or 8 bits, and no `g_idx`.")
def low_bit_matmul(
    walk: Walk,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    group_indices: Tensor = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if bits not in (2, 4, 8) or group_indices is not None:
        raise Unsupported("only 2, 4 or 8 bits without g_idx are supported. Quantize it again.")
    if dtype_of(codes) is not U8:
        raise ValueError("its weights must be uint8")
    blocks = -(-K // block_size)

    def by_block(factor: Tensor) -> Tensor:
        return walk.permute(walk.reshape(factor, (N, blocks)), (1, 0))

    weights, zero = _unpacked(walk, codes, bits, K, N), number(1 << bits - 1, U8)
    if zero_points is not None and dtype_of(zero_points) is U8:
        zero = _placed(walk, _unpacked(walk, zero_points, bits, blocks, N), weights, 0, block_size)
    elif zero_points is not None:
        zero = _placed(walk, by_block(zero_points), weights, 0, block_size)
    scale = _placed(walk, by_block(scales), weights, 0, block_size)
    factors = {"weights_scale": scale, "weights_zero_point": zero}
    return walk.graph.matmul(x, weights, bias, dtype=dtype_of(x).name, **factors)
