"""The gradients of attention, by five products for each block of queries.

The weights of a block are computed again from the saved log-sum-exp, so memory grows with the
number of keys and not with its square.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from primforge.core.dtypes import BOOLEAN, S32, S64
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.attention import Attention, AttentionGradients
from primforge.ir.expr import Expr, constant, lesser, where
from primforge.ir.stage import (
    Access,
    Contraction,
    ContractionMaths,
    FoldMaths,
    Reduce,
    Side,
    Write,
    reduced,
)
from primforge.maths.elementary import exp_nonpositive
from primforge.ops import attention
from primforge.ops.backward import operation
from primforge.ops.backward.operation import Backward, Wanted
from primforge.ops.building import Builder
from primforge.ops.operation import DROPOUT, Outline, Outlines
from primforge.ops.steps import Steps, seen_as, spread_over

_FEWEST_QUERIES = 128
"""They are the depth of two products, whose results are read and written for every block."""
_USUAL_SCORES = 1 << 21


def _part(access: Access, first: int, rows: int, columns: int | None = None) -> Access:
    """Some rows of each head, and their leading columns."""
    batch, heads, _, whole = access.layout.shape
    shape = batch, heads, rows, whole if columns is None else columns
    return access._replace(layout=access.layout.subtensor(shape, (0, 0, first, 0)))


def _transposed(access: Access) -> Access:
    return seen_as(access, 0, 1, 3, 2)


def _of_results(layout: Layout) -> Layout:
    return layout.permute((0, 1, 2, 3, None))


class _Blocks:
    def __init__(self, label: str, parameters: attention.Parameters, steps: Steps) -> None:
        self.label, self.steps, self.causal = label, steps, parameters[0]
        self.query, self.incoming = steps.tensors["query"], steps.tensors["diff_dst"]
        *self.heads, self.queries, depth = steps.shape("query")
        self.keys, self.scale = steps.shape("key")[2], attention.scale_of(parameters[1], depth)
        self.scores = (*self.heads, self.queries, self.keys)
        self.key, self.value = (
            spread_over(steps.tensors[name], (*self.heads, *steps.shape(name)[2:]))
            for name in ("key", "value")
        )

    def add(self, result: Access, logsumexp: Access, wanted: Wanted) -> None:
        steps = self.steps
        self.logsumexp = seen_as(logsumexp, 0, 1, 2, None)
        self.levels = steps.temporary("levels", self.logsumexp.layout.shape)
        builder = steps.builder(result.layout.shape)
        products = steps.read(builder, result) * steps.read(builder, self.incoming)
        steps.total(f"{self.label}, levels", builder, (self.levels, products))
        is_masked = "mask" in steps.tensors
        self.finite_key, self.finite_query = self.key, self.query
        if "query" in wanted and (is_masked or "kv_lengths" in steps.tensors):
            self.finite_key = spread_over(self._finite("key"), self.key.layout.shape)
        if "key" in wanted and (is_masked or "kv_lengths" in steps.tensors):
            self.finite_query = self._finite("query")

        rows = _USUAL_SCORES // (math.prod(self.heads) * self.keys) // 64 * 64
        rows = min(max(_FEWEST_QUERIES, 0 if self.causal else rows), self.queries)
        shape = (*self.heads, rows, self.keys)
        self.buffers = [steps.temporary(name, shape) for name in ("weights", "score gradients")]
        # The last block goes first, and writes for all keys what the others only add to.
        firsts = range(0, self.queries, rows)[::-1]
        sums = {name: self._sum_for(name, each, len(firsts)) for name, each in wanted.items()}
        for first in firsts:
            count = min(rows, self.queries - first)
            self._block(first, count, self._reach(first + count, first == firsts[0]), sums)
            steps.added.update(each.buffer for name, each in sums.items() if self._is_summed(name))
        for name, total in sums.items():
            if total is not wanted[name]:
                self._share_out(total, wanted[name])

    def _is_summed(self, name: str) -> bool:
        """Whether more than one block has a part in each element of a gradient."""
        return name != "query" and (name != "mask" or self.steps.shape(name)[-2:-1] in ((), (1,)))

    def _sum_for(self, name: str, result: Access, blocks: int) -> Access:
        """The gradient itself, unless heads share it or each block would round it."""
        shape = result.layout.shape
        if name in ("key", "value"):
            shape = (*self.heads, *shape[2:])
        rounds = blocks > 1 and self._is_summed(name) and result.dtype is not self.steps.real
        if shape == result.layout.shape and not rounds:
            return result
        return self.steps.temporary(f"sums for {name}", shape)

    def _share_out(self, total: Access, result: Access) -> None:
        if total.layout.shape != result.layout.shape:
            batch, heads, *rest = total.layout.dimensions
            sharing = heads.size // (own := result.layout.shape[1])
            groups = Dimension(own, heads.stride * sharing), heads._replace(size=sharing)
            total = total._replace(layout=Layout((batch, *groups, *rest)))
            result = seen_as(result, 0, 1, None, 2, 3)
        builder = self.steps.builder(total.layout.shape)
        self.steps.total(f"{self.label}, sums", builder, (result, self.steps.read(builder, total)))

    def _reach(self, stop: int, is_first: bool) -> int:
        """How many keys the queries before `stop` can see."""
        if is_first or not self.causal or "dst.mask" in self.steps.tensors:
            return self.keys
        ahead = self.keys - self.queries if self.causal == "bottom_right" else 0
        return min(max(stop + ahead, 1), self.keys)

    def _length(self, builder: Builder) -> Expr | None:
        spread = (self.heads[0],)
        order = (0, *[None] * (len(builder.shape) - 1))
        return attention.length_of(builder, self.keys, lambda it: it.spread(spread).permute(order))

    def _finite(self, name: str) -> Access:
        """Padding may be NaN, which 0 would not cancel. A NaN that counts is in the scores."""
        steps, builder = self.steps, self.steps.builder(self.steps.shape(name))
        copy, value = steps.temporary(f"finite {name}", builder.shape), steps.read(builder, name)
        write = steps.write(builder, copy, where(abs(value) < math.inf, value, 0))
        steps.map(f"{self.label}, finite {name}", builder, write)
        return copy

    def _product(
        self,
        what: str,
        sides: tuple[Access, Access],
        result: Access,
        finish: Callable[[Builder, Expr], Expr],
    ) -> None:
        steps = self.steps
        builder = steps.builder((*result.layout.shape, sides[0].layout.shape[-1]))
        left = builder.operand(seen_as(sides[0], 0, 1, 2, None, 3))
        right = builder.operand(seen_as(sides[1], 0, 1, None, 3, 2))
        value = finish(builder, reduced(0, steps.real))
        writes: tuple[Write, ...] = (steps.write(builder, result, value, _of_results),)
        to_real = builder.arithmetic.to_real
        maths = ContractionMaths(
            to_real(left),
            to_real(right),
            writes,
            (Side(left), Side(right)),
            steps.context.may_round,
            steps.context.may_use_tf32,
        )
        label = f"{self.label}, {what}"
        steps.stages.append(
            Contraction(label, builder.shape, builder.accesses, builder.scalars, maths)
        )

    def _scaled(self, builder: Builder, total: Expr) -> Expr:
        return total * builder.scalar(self.scale, builder.real)

    def _over_scores(self, builder: Builder, first: int, layout: Layout) -> Layout:
        part = layout.spread(self.scores).subtensor(builder.shape[:4], (0, 0, first, 0))
        return part if len(builder.shape) == 4 else _of_results(part)

    def _of_rows(self, builder: Builder, first: int, tensor: Access) -> Expr:
        return self.steps.read(builder, _part(tensor, first, builder.shape[2]), _of_results)

    def _score(self, first: int, builder: Builder, total: Expr) -> tuple[Expr, Expr]:
        """Also whether it counts."""
        score, counts = self._scaled(builder, total), constant(1, BOOLEAN)
        bias = attention.bias_of(builder, functools.partial(self._over_scores, builder, first))
        if bias is not None:
            score, counts = score + bias, bias != -math.inf
        index = S32 if max(self.queries, self.keys) < 1 << 30 else S64
        key, length = builder.position(3).cast(index), self._length(builder)
        if length is not None:
            counts &= key < length.cast(index)
        if self.causal:
            last = builder.position(2) + builder.scalar(first, S64)
            if self.causal == "bottom_right":
                last += builder.scalar(self.keys, S64) if length is None else length
                last -= builder.scalar(self.queries, S64)
            counts &= key <= last.cast(index)
        return score, counts

    def _weight(self, first: int, builder: Builder, total: Expr) -> Expr:
        score, counts = self._score(first, builder, total)
        # Rounding may leave a score above what the forward pass found.
        exponent = lesser(0, score - self._of_rows(builder, first, self.logsumexp))
        return where(counts, exp_nonpositive(exponent), 0)

    def _weigh(self, first: int, sides: tuple[Access, Access], spare: Access, kept: Access) -> None:
        steps, mask = self.steps, self.steps.tensors.get("mask")
        if mask is None or mask.dtype is BOOLEAN:
            self._product("weights", sides, kept, functools.partial(self._weight, first))
            return

        def masked(builder: Builder, total: Expr) -> Expr:
            score, counts = self._score(first, builder, total)
            return where(counts, score, -math.inf)

        # Beside a mask of -1e9 over a whole row, a log-sum-exp has lost the logarithm of the sum.
        self._product("masked scores", sides, spare, masked)
        builder = steps.builder(kept.layout.shape)
        x, largest, total = steps.read(builder, spare), *(reduced(at, steps.real) for at in (0, 1))
        costly = exp_nonpositive(x - largest)
        passes = (Reduce("max_of_numbers", x, largest),), (Reduce("sum", costly, total),)
        write = steps.write(builder, kept, where(x == -math.inf, 0, costly * (1 / total)))
        steps.fold(
            f"{self.label}, weights", builder, FoldMaths(passes, (write,), costly=costly), [3]
        )

    def _dropped(self, first: int, builder: Builder, value: Expr) -> Expr:
        if DROPOUT[0] not in self.steps.tensors:
            return value
        view = functools.partial(self._over_scores, builder, first)
        return value * attention.dropout_factor(builder, self.scores, view)

    def _block(self, first: int, rows: int, keys: int, sums: Wanted) -> None:
        steps = self.steps
        weights, scores = (
            each._replace(layout=Layout.row_major((*self.heads, rows, keys)))
            for each in self.buffers
        )
        query, incoming = (_part(each, first, rows) for each in (self.query, self.incoming))
        sides = query, _transposed(_part(self.key, 0, keys))
        self._weigh(first, sides, scores, weights)

        def through_softmax(builder: Builder, total: Expr) -> Expr:
            weight = steps.read(builder, weights, _of_results)
            above = self._dropped(first, builder, total) - self._of_rows(
                builder, first, self.levels
            )
            return where(weight == 0, 0, weight * above)

        if sums.keys() - {"value"}:
            sides = incoming, _transposed(_part(self.value, 0, keys))
            self._product("scores", sides, scores, through_softmax)
        if "query" in sums:
            sides = scores, _part(self.finite_key, 0, keys)
            self._product("query", sides, _part(sums["query"], first, rows), self._scaled)
        if "key" in sums:
            sides = _transposed(scores), _part(self.finite_query, first, rows)
            self._product("key", sides, _part(sums["key"], 0, keys), self._scaled)
        if "mask" in sums:
            rank = len(sums["mask"].layout.shape)
            mask = seen_as(sums["mask"], *[None] * (4 - rank), *range(rank))
            mask = mask if self._is_summed("mask") else _part(mask, first, rows)
            builder = steps.builder(scores.layout.shape)
            steps.total(f"{self.label}, mask", builder, (mask, steps.read(builder, scores)))
        if "value" in sums:
            if DROPOUT[0] in steps.tensors:
                builder = steps.builder(weights.layout.shape)
                value = self._dropped(first, builder, steps.read(builder, weights))
                steps.map(f"{self.label}, dropout", builder, steps.write(builder, scores, value))
                weights = scores
            sides = _transposed(weights), incoming
            self._product("value", sides, _part(sums["value"], 0, keys), lambda _, total: total)


class AttentionBackward(Backward):
    forward = attention.Attention()
    fields = ("query", "key", "value", "mask")
    only_if_asked = ("mask",)
    reuses = ("dst", "logsumexp")

    def outline(self, parameters: operation.Parameters, tensors: Outlines) -> dict[str, Outline]:
        results = super().outline(parameters, tensors)
        if "mask" in results and tensors["mask"].dtype is BOOLEAN:
            raise InvalidArgument(
                "wrt names mask, which is boolean: only a mask that is added to the scores has a "
                "gradient. Pass a float mask, or take it out of wrt."
            )
        return results

    def gradients(self, parameters: attention.Parameters, steps: Steps, wanted: Wanted) -> None:
        # The temporaries of the parts are theirs alone, as a schedule may do without them.
        parts, tensors = Steps(steps.context), steps.tensors
        parts.added |= steps.added
        blocks = _Blocks(self.name, parameters, parts)
        if 0 in blocks.scores:
            for each in wanted.values():
                steps.zero(self.name, each)
            return
        result, logsumexp = tensors.get("saved_dst"), tensors.get("saved_logsumexp")
        is_saved = bool(result and logsumexp)
        if not (result and logsumexp):
            result = parts.temporary("attention's result", steps.shape("diff_dst"))
            logsumexp = parts.temporary("logsumexp", blocks.scores[:3])
        inputs = self.forward_inputs(steps) | {"dst.logsumexp": logsumexp}
        (forward,) = self.forward.plan(parameters, steps.context_for(result, inputs)).stages
        assert isinstance(forward, Attention)
        if not is_saved:
            parts.stages.append(forward)
        blocks.add(result, logsumexp, wanted)
        adds = any(each.buffer in steps.added for each in wanted.values())
        described = forward, is_saved, tensors["diff_dst"], wanted, adds
        steps.stages.append(AttentionGradients(self.name, *described, parts.plan()))
