"""`Attention`, as our fused kernel wherever that means the same."""

from __future__ import annotations

import math
from typing import Any

from primforge.core.dtypes import BOOLEAN, F64
from primforge.onnx.operators.gathers import pad
from primforge.onnx.table import operator
from primforge.onnx.tensors import CODES, dtype_of
from primforge.onnx.walk import Tensor, Walk


def _with_heads(walk: Walk, x: Tensor, heads: int) -> Tensor:
    batch, length, width = x.shape
    return walk.permute(walk.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


@operator(
    "Attention",
    limits="Not fused with `softcap`, windows, `nonpad_kv_seqlen` or the scores as an output.",
)
def attention(
    walk: Walk,
    *inputs: Tensor,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: int | None = None,
) -> tuple[Any, ...]:
    query, key, value = inputs[:3]
    mask, past_key, past_value, lengths = (*inputs[3:], None, None, None, None)[:4]
    is_flat, graph = len(query.shape) == 3, walk.graph
    if is_flat:
        if not (q_num_heads and kv_num_heads):
            raise ValueError("inputs of three axes need q_num_heads and kv_num_heads")
        query = _with_heads(walk, query, q_num_heads)
        key, value = (_with_heads(walk, each, kv_num_heads) for each in (key, value))
    is_plain = not (softcap or walk.wants(3)) and lengths is None
    is_plain &= max(left_window_size, right_window_size) < 0
    is_plain &= softmax_precision != CODES[F64] or dtype_of(query) is F64
    is_plain &= mask is None or dtype_of(mask) is BOOLEAN or dtype_of(mask).is_float
    # The diagonal starts after the past, which is a corner only if each new key has its query.
    is_plain &= not is_causal or past_key is None or query.shape[2] == key.shape[2]
    if not is_plain:
        return walk.expand_definition(inputs)
    if past_key is not None:
        key, value = graph.concat([past_key, key], 2), graph.concat([past_value, value], 2)
    if mask is not None and mask.shape and mask.shape[-1] < key.shape[2] and walk.version > 23:
        widths = [*[0] * (2 * len(mask.shape) - 1), key.shape[2] - mask.shape[-1]]
        blocked = 0.0 if dtype_of(mask) is BOOLEAN else -math.inf
        mask = pad(walk, mask, widths, blocked, mode="constant")
    corner = bool(is_causal) and ("top_left" if past_key is None else "bottom_right")
    result = graph.attention(query, key, value, mask, causal=corner, scale=scale)
    if is_flat:
        batch, heads, length, width = result.shape
        result = walk.reshape(walk.permute(result, (0, 2, 1, 3)), (batch, length, heads * width))
    return result, key, value
