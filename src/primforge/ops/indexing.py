"""Reading a tensor at computed indices along some axes, and at the stage's own along the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from primforge.core.dtypes import BOOLEAN, S64
from primforge.core.layout import Dimension, Layout
from primforge.ir import stage as ir
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import Access, Loaded, load_fact
from primforge.maths.conversions import value_type
from primforge.ops.building import Builder, View, as_it_is

_FASTEST_PACE = 4
"""Beyond this, most of what lies between the wanted elements would be loaded in vain."""


class _Digits:
    """Takes an index along one dimension apart, with the dimension's numbers as arguments."""

    def __init__(self, builder: Builder, dimension: Dimension) -> None:
        def stride(value: int) -> Expr:
            return constant(1, S64) if value == 1 else builder.scalar(value, S64)

        self.start = builder.scalar(dimension.start, S64) if dimension.blocks else 0
        self.blocks = [
            (builder.scalar(extent, S64), stride(step)) for extent, step in dimension.blocks
        ]
        self.stride = stride(dimension.stride)

    def terms(self, index: Expr) -> Iterator[tuple[Expr, Expr]]:
        index = index.cast(S64) + self.start if self.blocks else index
        for extent, stride in reversed(self.blocks):
            yield index % extent, stride
            index //= extent
        yield index, self.stride


class Indexed:
    """A buffer of the stage's rank, whose `axes` may have other sizes than the stage's.

    `paces` may promise, for an axis, that its indices will be operands whose elements never fall,
    and rise by at most so much from one to the next. With a `view`, which places the other axes
    among the stage's, the buffer may have any rank.
    """

    def __init__(
        self,
        builder: Builder,
        access: Access,
        axes: Sequence[int],
        paces: Mapping[int, int] = {},
        view: View = as_it_is,
    ) -> None:
        dimensions, self._dtype = list(access.layout.dimensions), value_type(access.dtype)
        own = {axis: dimensions[axis] for axis in axes}
        own = {axis: each for axis, each in own.items() if each.stride or each.blocks}
        for axis in axes:
            dimensions[axis] = Dimension(1, 0)
        rest = Layout(tuple(dimensions), access.layout.offset)
        name = builder.add(access._replace(layout=rest), view)
        order = sorted(own, key=lambda axis: own[axis].stride == 1 and not own[axis].blocks)
        self._digits = {axis: _Digits(builder, own[axis]) for axis in order}
        strides = [each.stride for each in own.values()]
        strides += [stride for each in own.values() for _, stride in each.blocks]
        reaches = [max(map(abs, each.reach())) for each in own.values() if each.size]
        builder.scalars[load_fact(name, "grain")] = math.gcd(*strides)
        builder.scalars[load_fact(name, "reach")] = sum(reaches)
        pace = 0
        if order and (last := own[order[-1]]).stride == 1 and not last.blocks:
            builder.scalars[load_fact(name, "run")], pace = last.size, paces.get(order[-1], 0)
        self._source = Loaded(name, pace if pace <= _FASTEST_PACE else 0)

    def at(self, indices: Mapping[int, Expr], valid: Expr | None = None) -> Expr:
        """The stored values. The indices must lie inside their axes wherever `valid` holds."""
        terms = [term for axis, each in self._digits.items() for term in each.terms(indices[axis])]
        if not terms and valid is None:
            return ir.operand(self._source.name, self._dtype)
        valid = constant(1, BOOLEAN) if valid is None else valid
        return ir.load(self._source, self._dtype, valid, terms)


class IndexedInput:
    """As `Indexed`, for one of the call's main inputs, with its scale and its zero point."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        axes: Sequence[int],
        paces: Mapping[int, int] = {},
        view: View = as_it_is,
    ) -> None:
        def part(access: Access) -> Indexed:
            layout = access.layout.spread(builder.context.shape(name))
            return Indexed(builder, access._replace(layout=layout), axes, paces, view)

        tensors, self._builder = builder.context.tensors, builder
        found = [tensors.get(f"{name}_{kind}") for kind in ("scale", "zero_point")]
        self._stored = part(tensors[name])
        self._quantization = [None if each is None else part(each) for each in found]

    def at(self, indices: Mapping[int, Expr], *, last: bool = False) -> Expr:
        """The real values, as `Builder.value` gives them."""
        arithmetic = self._builder.closing() if last else self._builder.arithmetic
        factors = [None if each is None else each.at(indices) for each in self._quantization]
        return arithmetic.dequantize(self._stored.at(indices), *factors)
