"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

from primforge.ir.expr import where
from primforge.torch.forms import require
from primforge.torch.operators.elementwise import combine
from primforge.torch.table import Site, Value, dtype_of, operator


@operator("mm", "bmm", "mv", "dot")
def product(site: Site, left: Value, right: Value, bias: Value = None) -> Value:
    require(dtype_of(left).is_float, "it multiplies integers")
    require(left.dtype == right.dtype, "its sides differ in type")
    return site.graph.matmul(left, right, bias)


@operator("addmm")
def affine(site: Site, bias: Value, left: Value, right: Value, beta: float, alpha: float) -> Value:
    if alpha == beta == 1:
        return product(site, left, right, bias)
    require(alpha, "alpha is 0")
    scaled = combine(site, "mul", product(site, left, right), alpha)
    return combine(site, "add", scaled, combine(site, "mul", bias, beta)) if beta else scaled


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    mask: Value,
    scale: float | None,
) -> tuple[Value, Value]:
    require(not dropout, "it has dropout")
    found = site.graph.attention(
        query, key, value, mask, causal=causal, scale=scale, save=site.wants(1)
    )
    if not site.wants(1):
        return found, None
    # PyTorch's backward pass expects 0 for a query that sees no key.
    sums = found.logsumexp
    finite = site.map("finite", lambda x: where(x == -math.inf, 0, x), [sums], dtype_of(sums))
    return found.dst, finite


def _fused_attention(site: Site, *arguments: Any) -> tuple[Value, ...]:
    """Whichever kernel PyTorch chose on CUDA. What it saves is in a form of that kernel's own."""
    others = site.forms[1:]
    require(not any(others), "PyTorch's backward pass needs its statistics")
    return attention(site, *arguments)[0], *others


@operator("_scaled_dot_product_flash_attention")
def flash_attention(site: Site, query: Value, key: Value, value: Value, *more: Any) -> Any:
    dropout, causal, _, scale = more
    require(not causal or query.shape[-2] == key.shape[-2], "its triangle is not square")
    return _fused_attention(site, query, key, value, dropout, causal, None, scale)


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def masked_attention(site: Site, query: Value, key: Value, value: Value, *more: Any) -> Any:
    mask, _, dropout, causal, *_, scale = more
    return _fused_attention(site, query, key, value, dropout, causal, mask, scale)


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(site: Site, *arguments: Any) -> tuple[Value, ...]:
    *tensors, result, logsumexp, dropout, causal, mask, scale = arguments
    require(not dropout, "it has dropout")
    names = "query", "key", "value"
    found = site.graph.attention_backward(
        *tensors,
        mask,
        causal=causal,
        scale=scale,
        saved={"dst": result, "logsumexp": logsumexp},
        wrt=[name for at, name in enumerate(names) if site.wants(at)],
    )
    return tuple([getattr(found, name) for name in names])
