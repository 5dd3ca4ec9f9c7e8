"""The stage that weighs values by the softmax of a product, without ever holding the scores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from primforge.ir.expr import Expr, node

if TYPE_CHECKING:
    from primforge.ir.stage import Access, Plan, Write

BATCH, HEAD, PART, QUERY, KEY, DEPTH, COLUMN = AXES = range(7)
"""Each part takes its share of the keys. A plan has one, and a schedule may make more."""

Corner: TypeAlias = Literal["top_left", "bottom_right"]


class Earlier(NamedTuple):
    """Of results that another kernel has written. Neither varies along the keys or the columns."""

    logsumexp: Expr
    is_doubtful: Expr


class AttentionMaths(NamedTuple):
    """Writes use `mean`, and row writes `largest` and `total`. Without keys: 0, -inf and 0."""

    query: Expr
    key: Expr
    value: Expr
    writes: tuple[Write, ...]
    row_writes: tuple[Write, ...] = ()
    """They do not vary along the columns."""
    bias: Expr | None = None
    """It is added to a score, and -inf leaves the key out whatever the score."""
    factor: Expr | None = None
    """It multiplies a weight after the softmax."""
    length: Expr | None = None
    """How many keys count, as an s64 that varies only along the batch. No others are read."""
    causal: Corner | None = None
    earlier: Earlier | None = None
    """Only rows that are in doubt need be computed, though all have their row writes."""

    @property
    def mean(self) -> Expr:
        return node("reduced", self.query.dtype, attribute=0)

    @property
    def largest(self) -> Expr:
        """Of a row's scores."""
        return node("reduced", self.query.dtype, attribute=1)

    @property
    def total(self) -> Expr:
        """Of exp(score - largest)."""
        return node("reduced", self.query.dtype, attribute=2)

    @property
    def left(self) -> Expr:
        return self.query

    @property
    def right(self) -> Expr:
        """All else that is read before a result is ready, as a contraction's right side is."""
        others = (self.bias, self.factor, self.length, *(self.earlier or ()))
        factors = (each.cast(self.key.dtype) for each in others if each is not None)
        return math.prod(factors, start=self.key * self.value)


class Attention(NamedTuple):
    label: str
    shape: tuple[int, ...]
    accesses: Mapping[str, Access]
    scalars: Mapping[str, float]
    maths: AttentionMaths
    sharing: int
    """So many neighbouring heads have the same keys and values."""

    @property
    def is_empty(self) -> bool:
        return math.prod(self.shape[:KEY]) * (self.shape[COLUMN] + len(self.maths.row_writes)) == 0


class AttentionGradients(NamedTuple):
    """A whole backward pass. A schedule that has no better way runs its `parts`."""

    label: str
    forward: Attention
    """It writes a plain result and a logsumexp, and is not itself to be run."""
    is_saved: bool
    """Whether those two are there already. If not, they lie among the temporaries of `parts`."""
    incoming: Access
    gradients: Mapping[str, Access]
    """By the name of the input, and in its shape."""
    adds: bool
    """To what the gradients hold."""
    parts: Plan

    @property
    def is_empty(self) -> bool:
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forward.shape

    @property
    def accesses(self) -> Mapping[str, Access]:
        return {
            f"{name} of part {number}": access
            for number, stage in enumerate(self.parts.stages)
            for name, access in stage.accesses.items()
        }
