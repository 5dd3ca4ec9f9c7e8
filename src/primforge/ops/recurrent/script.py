"""The few kinds of stage that a recurrent network is written in, and the loop around some."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from primforge.core.dtypes import DType
from primforge.core.layout import Dimension, Layout
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import (
    Access,
    Contraction,
    Fold,
    FoldMaths,
    Loop,
    Moving,
    Plan,
    Reduce,
    Stage,
    Write,
    reduced,
)
from primforge.ops.building import Builder, Context, View
from primforge.ops.matmul import product_plan

_SUFFIXES = ("", "_scale", "_zero_point")
_LINE = 16
_ALIASING_BYTES = 1024


class Values(NamedTuple):
    """A tensor with its scale and its zero point, which are spread over it."""

    stored: Access
    scale: Access | None = None
    zero_point: Access | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.layout.shape

    def seen(self, view: View) -> Values:
        return self.changed(lambda access: access._replace(layout=view(access.layout)))

    def changed(self, change: Callable[[Access], Access]) -> Values:
        factors = self.scale, self.zero_point
        return Values(change(self.stored), *(each and change(each) for each in factors))

    def part(self, axis: int, first: int, size: int) -> Values:
        shape, corner = list(self.shape), [0] * len(self.shape)
        shape[axis], corner[axis] = size, first
        return self.seen(lambda layout: layout.subtensor(shape, corner))

    def at(self, index: int) -> Values:
        """Without the first axis."""
        return self.seen(
            lambda layout: Layout(
                layout.dimensions[1:], layout.offset + layout.dimensions[0].offset_of(index)
            )
        )

    def permute(self, *axes: int | None) -> Values:
        return self.seen(lambda layout: layout.permute(axes))


def values_of(context: Context, name: str) -> Values:
    stored, shape = context.tensors[name], context.shape(name)
    factors = (context.tensors.get(name + suffix) for suffix in _SUFFIXES[1:])
    return Values(
        stored, *(each and each._replace(layout=each.layout.spread(shape)) for each in factors)
    )


class Map:
    """One element-wise stage, on real values. Its tensors broadcast."""

    def __init__(self, context: Context, shape: Sequence[int]) -> None:
        self.builder, self.writes = Builder(context, shape), list[Write]()
        self.zero = constant(0, self.builder.real)

    def _factors(self, values: Values) -> list[Expr | None]:
        return [self.builder.operand(each) if each else None for each in values[1:]]

    def read(self, values: Values) -> Expr:
        arithmetic, stored = self.builder.arithmetic, self.builder.operand(values.stored)
        return arithmetic.to_real(arithmetic.dequantize(stored, *self._factors(values)))

    def write(self, values: Values, value: Expr) -> None:
        stored = self.builder.arithmetic.quantize(value, *self._factors(values))
        self.writes.append(Write(self.builder.add(values.stored), stored))


class Script:
    def __init__(self, context: Context) -> None:
        self.context, self.real = context, context.arithmetic.real
        self.stages: list[Stage] = []
        self.temporaries: dict[str, int] = {}

    def plan(self) -> Plan:
        return Plan(tuple(self.stages), self.temporaries)

    def temporary(self, name: str, shape: Sequence[int], dtype: DType | None = None) -> Values:
        """Those of one name share their memory. Rows are aligned, and in different cache sets."""
        dtype, line = dtype or self.real, -(-shape[-1] // _LINE) * _LINE
        line += _LINE * (line > 0 and dtype.bytes_for(line) % _ALIASING_BYTES == 0)
        whole, name = Layout.row_major([*shape[:-1], line]), f"rnn {name}"
        size = dtype.bytes_for(whole.span()[1])
        self.temporaries[name] = max(self.temporaries.get(name, 0), size)
        return Values(Access(name, dtype, whole.subtensor(shape, [0] * len(shape))))

    @contextmanager
    def map(self, label: str, shape: Sequence[int]) -> Iterator[Map]:
        stage = Map(self.context, shape)
        yield stage
        self.stages.append(stage.builder.map(label, *stage.writes))

    def add_up(self, label: str, result: Values, *terms: Values) -> Values:
        """A copy of one term, or zeros for none."""
        with self.map(label, result.shape) as stage:
            first, *others = list(map(stage.read, terms)) or [stage.zero]
            stage.write(result, sum(others, first))
        return result

    def total(
        self, label: str, result: Values, axes: Sequence[int], *factors: Values, adds: bool = False
    ) -> None:
        """The sum of products along `axes`, which `result` has with a size of 1, or lacks."""
        stage = Map(self.context, factors[0].shape)
        product, total = (
            functools.reduce(Expr.__mul__, map(stage.read, factors)),
            reduced(0, self.real),
        )
        stage.write(result, total + stage.read(result) if adds else total)
        maths = FoldMaths(((Reduce("sum", product, total),),), row_writes=tuple(stage.writes))
        self.stages.append(stage.builder.fold(label, maths, axes))

    def product(
        self, label: str, result: Values, left: Values, right: Values, addend: Values | None = None
    ) -> Values:
        """`left @ right.T + addend`. The addend may be the result."""
        named = {"src": left, "weights": right, "dst": result, "bias": addend}
        tensors = {
            name + suffix: access
            for name, values in named.items()
            for suffix, access in zip(_SUFFIXES, values or (), strict=False)
            if access
        }
        arithmetic = self.context.arithmetic._replace(result=result.stored.dtype)
        context = self.context._replace(tensors=tensors, post_ops=(), arithmetic=arithmetic)
        rows = range(len(left.shape) - 1)
        stages, temporaries = product_plan(
            label, context, (*result.shape, left.shape[-1]),
            lambda layout: layout.permute((*rows, None, len(rows))),
            lambda layout: layout,
            lambda layout: layout.permute((*rows, len(rows), None)),
        )  # fmt: skip
        self.stages += stages
        self.temporaries.update(temporaries)
        return result

    @contextmanager
    def loop(self, label: str, turns: int, falls: bool) -> Iterator[Callable[[Values], Values]]:
        """Yields what takes a tensor whose first axis is time to the current step of it."""
        first, moving = len(self.stages), dict[str, Moving]()

        def follow(access: Access) -> Access:
            (time, *others), offset = access.layout
            assert not time.blocks, "a loop moves by strides"
            layout = Layout(tuple(others), offset + falls * (turns - 1) * time.stride)
            if not (pace := access.dtype.bytes_for(time.stride) * (-1 if falls else 1)):
                return access._replace(layout=layout)
            moving[name := f"{access.buffer}, by {pace}"] = Moving(access.buffer, pace)
            return Access(name, access.dtype, layout)

        yield lambda values: values.changed(follow)
        body = [each for each in self.stages[first:] if isinstance(each, Fold | Contraction)]
        self.stages[first:] = [Loop(label, turns, tuple(body), moving)]


def at_every_step(values: Values, steps: int) -> Values:
    """One place that serves for all steps."""
    return values.seen(
        lambda layout: Layout((Dimension(steps, 0), *layout.dimensions), layout.offset)
    )
