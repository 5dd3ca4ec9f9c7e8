"""attention: softmax(scale * query @ key.T + mask) @ value, for each head."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from primforge.core import checks
from primforge.core.dtypes import BOOLEAN, F32, F64, S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir import attention as ir
from primforge.ir.attention import BATCH, COLUMN, DEPTH, HEAD, KEY, QUERY, AttentionMaths
from primforge.ir.expr import Expr, constant, greater, lesser, where
from primforge.ir.stage import Plan, Write
from primforge.maths import elementary
from primforge.maths.conversions import convert
from primforge.maths.random_numbers import dropped_out
from primforge.ops.building import Builder, Context, View
from primforge.ops.operation import DROPOUT, Operation, Outline, Outlines, row_major
from primforge.ops.sizes import Size, agree, check_spreads

Parameters = tuple[Any, float | None, bool]


def _view(*own: int, over: tuple[int, ...] | None = None) -> View:
    """For a tensor whose axes are these of the stage, once it is spread `over` a shape."""
    order = [own.index(axis) if axis in own else None for axis in ir.AXES]
    return lambda layout: (layout if over is None else layout.spread(over)).permute(order)


def scale_of(given: float | None, depth: int) -> float:
    return 1 / math.sqrt(max(depth, 1)) if given is None else given


def bias_of(builder: Builder, view: View) -> Expr | None:
    """What the mask adds to the scores."""
    bias = builder.optional("mask", view)
    if bias is not None and builder.context.tensors["mask"].dtype is BOOLEAN:
        return where(bias.cast(BOOLEAN), constant(0, builder.real), -math.inf)
    return None if bias is None else builder.arithmetic.to_real(bias)


def length_of(builder: Builder, keys: int, view: View) -> Expr | None:
    """How many keys count."""
    length = builder.optional("kv_lengths", view)
    if length is None:
        return None
    return lesser(greater(convert(length, S64), 0), builder.scalar(keys, S64))


def dropout_factor(builder: Builder, scores: tuple[int, ...], view: View) -> Expr:
    """Dropout falls on the weights, which are counted as the elements of a result would be."""
    context = builder.context
    weights = context.tensors["query"]._replace(layout=Layout.row_major(scores))
    builder.context = context._replace(tensors={**context.tensors, "dst": weights})
    probability = builder.arithmetic.to_real(builder.read("dropout_p", Layout.first_element))
    return dropped_out(constant(1, builder.real), builder.kept(view), probability)


def _shares(heads: Size, whole: Size) -> bool:
    if isinstance(heads, int) and isinstance(whole, int):
        return heads == whole or (heads > 0 and whole % heads == 0)
    return heads == 1 or agree(heads, whole)


class Attention(Operation):
    name = "attention"
    inputs = ("query", "key", "value", "mask", "kv_lengths")
    main = ("query", "key", "value")
    keyword_only = ("kv_lengths",)
    drops_its_result = False

    def parameters(self, *given: Any) -> Parameters:
        causal, scale, save = given
        if causal is None or isinstance(causal, int | np.bool_ | np.integer):
            causal = "top_left" if causal is not None and checks.flag(causal, "causal") else False
        else:
            causal = checks.choice(causal, "causal", ("top_left", "bottom_right"))
        return (
            causal,
            None if scale is None else checks.number(scale, "scale"),
            checks.flag(save, "save"),
        )

    def saves(self, parameters: Parameters) -> bool:
        return parameters[2]

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        query, key, value = shapes = [tensors[name].shape for name in self.main]
        given = f"query is {query}, key is {key} and value is {value}"
        if any(len(each) != 4 for each in shapes):
            raise InvalidArgument(
                f"{given}: each must be (batch, heads, tokens, features). Add axes of size 1, and "
                "transpose an array that is (batch, tokens, heads, features): that copies nothing."
            )
        if not agree(query[3], key[3]) or not agree(key[2], value[2]):
            raise InvalidArgument(
                f"{given}: key must have query's features and value's tokens. Pass key as "
                "(batch, heads, tokens, features), not transposed."
            )
        for name, shape in (("key", key), ("value", value)):
            if not (shape[0] == 1 or agree(shape[0], query[0])) or not _shares(shape[1], query[1]):
                raise InvalidArgument(
                    f"{given}: {name}'s batch must be 1 or query's, and its number of heads must "
                    "divide query's. Correct its first two axes."
                )
        if mask := tensors.get("mask"):
            check_spreads("mask", mask.shape, "the scores", (*query[:3], key[2]))
            if mask.dtype.is_integer and mask.dtype is not BOOLEAN:
                raise InvalidArgument(
                    f"mask is {mask.dtype.name}: it must be boolean, where true attends, or a "
                    "float that is added to the scores. For ones and zeros, pass mask != 0."
                )
        if lengths := tensors.get("kv_lengths"):
            check_spreads("kv_lengths", lengths.shape, "the batch", query[:1])
            if lengths.dtype.is_float or lengths.dtype is BOOLEAN:
                raise InvalidArgument(
                    f"kv_lengths is {lengths.dtype.name}: it counts keys, so use integers."
                )
        dtype = tensors["query"].dtype if tensors["query"].dtype.is_float else F32
        order = tensors["query"].arrangement._replace(blocks=())
        result = Outline((*query[:3], value[3]), dtype if dtype.bits > 8 else F32, order)
        saved = Outline(query[:3], F64 if dtype is F64 else F32, row_major(3))
        return {"dst": result, **({"logsumexp": saved} if parameters[2] else {})}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        (causal, scale, _), tensors = parameters, context.tensors
        *rows, depth = context.shape("query")
        keys, columns = context.shape("value")[2:]
        scores = (*rows, keys)
        builder = Builder(context, (*rows[:2], 1, rows[2], keys, depth, columns))
        real, to_real = builder.real, builder.arithmetic.to_real
        query, key, value = (
            to_real(builder.value(name, _view(BATCH, HEAD, *axes)))
            for name, axes in zip(
                self.main, ((QUERY, DEPTH), (KEY, DEPTH), (KEY, COLUMN)), strict=True
            )
        )
        query *= builder.scalar(scale_of(scale, depth), real)
        over_scores = _view(BATCH, HEAD, QUERY, KEY, over=scores)
        bias = bias_of(builder, over_scores)
        length = length_of(builder, keys, _view(BATCH, over=scores[:1]))
        factor = dropout_factor(builder, scores, over_scores) if "dropout_p" in tensors else None
        kept = {name: each for name, each in tensors.items() if name not in DROPOUT}
        builder.context = context._replace(tensors=kept)
        maths = AttentionMaths(query, key, value, (), (), bias, factor, length, causal or None)
        writes = (builder.finish(maths.mean, _view(BATCH, HEAD, QUERY, COLUMN)),)
        saved = [each for name, each in tensors.items() if name == "dst.logsumexp"]
        row_writes = [
            Write(
                builder.add(each, _view(BATCH, HEAD, QUERY)),
                maths.largest + elementary.log(maths.total),
            )
            for each in saved
        ]
        sharing = math.gcd(*(rows[1] // max(context.shape(name)[1], 1) for name in self.main[1:]))
        stage = ir.Attention(
            self.name, builder.shape, builder.accesses, builder.scalars,
            maths._replace(writes=writes, row_writes=tuple(row_writes)), max(sharing, 1),
        )  # fmt: skip
        return Plan((stage,), {})
