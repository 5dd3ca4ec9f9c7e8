"""A plan that is put together a stage at a time, from folds and from other operations' plans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from primforge.core.dtypes import DType
from primforge.core.layout import Layout
from primforge.ir.attention import AttentionGradients
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import (
    Access,
    FoldMaths,
    Loop,
    Plan,
    Reduce,
    Stage,
    Write,
    operand_names,
    reduced,
)
from primforge.maths.post_ops import PostOp
from primforge.ops.building import (
    Builder,
    Context,
    View,
    as_it_is,
    temporary_in_order,
    temporary_like,
)
from primforge.ops.operation import Operation

_ADDING = (PostOp("sum", (None,)),)


def seen_as(access: Access, *axes: int | None) -> Access:
    """With its axes in another order. None adds one of size 1."""
    return access._replace(layout=access.layout.permute(axes))


def spread_over(access: Access, shape: Sequence[int]) -> Access:
    return access._replace(layout=access.layout.spread(shape))


class Steps:
    """`tensors` may be changed, and the builders that are made afterwards see that."""

    def __init__(self, context: Context) -> None:
        self.tensors = dict(context.tensors)
        self.context = context._replace(tensors=self.tensors, post_ops=())
        self.real = context.arithmetic.real
        self.stages: list[Stage] = []
        self.temporaries: dict[str, int] = {}
        self.added: set[str] = set()
        """The buffers that `write`, `total` and `run` add to, so each place must come only once."""

    def plan(self) -> Plan:
        return Plan(tuple(self.stages), self.temporaries)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].layout.shape

    def _unused(self, name: str) -> str:
        return f"{name} {len(self.temporaries)}" if name in self.temporaries else name

    def temporary(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType | None = None,
        like: Layout | None = None,
    ) -> Access:
        """Of `real` numbers by default, and row-major unless its axes are to lie `like` others."""
        described = self._unused(f"{name}, kept"), shape, dtype or self.real
        access, entry = temporary_in_order(*described, like) if like else temporary_like(*described)
        self.temporaries.update(entry)
        return access

    def builder(self, shape: Sequence[int]) -> Builder:
        return Builder(self.context, shape)

    def read(self, builder: Builder, source: str | Access, view: View = as_it_is) -> Expr:
        """A tensor's values, as `real` numbers."""
        access = self.tensors[source] if isinstance(source, str) else source
        return builder.arithmetic.to_real(builder.operand(access, view))

    def write(self, builder: Builder, result: Access, value: Expr, view: View = as_it_is) -> Write:
        if result.buffer in self.added:
            value += self.read(builder, result, view)
        return Write(builder.add(result, view), value)

    def fold(self, label: str, builder: Builder, maths: FoldMaths, axes: Sequence[int]) -> None:
        used = {write.name for write in maths.writes + maths.row_writes}
        used.update(name for value in maths.values() for name in operand_names(value))
        accesses = {name: each for name, each in builder.accesses.items() if name in used}
        self.stages.append(builder.fold(label, maths, axes)._replace(accesses=accesses))

    def map(self, label: str, builder: Builder, *writes: Write) -> None:
        self.fold(label, builder, FoldMaths(writes=writes), ())

    def total(self, label: str, builder: Builder, *terms: tuple[Access, Expr]) -> None:
        """Sum each value over the axes along which its result is broadcast to the stage's shape."""
        rank, alike = len(builder.shape), dict[tuple[int, ...], list[tuple[Access, Expr]]]()
        for result, value in terms:
            sizes = (*[1] * rank, *result.layout.shape)[len(result.layout.shape) :]
            axes = tuple(axis for axis in range(rank) if sizes[axis] != builder.shape[axis])
            alike.setdefault(axes, []).append((result, value))
        for axes, group in alike.items():
            if not axes:
                self.map(label, builder, *(self.write(builder, *each) for each in group))
                continue
            sums = [
                Reduce("sum", value, reduced(number, value.dtype))
                for number, (_, value) in enumerate(group)
            ]
            writes = [
                self.write(builder, result, each.result)
                for (result, _), each in zip(group, sums, strict=True)
            ]
            self.fold(label, builder, FoldMaths((tuple(sums),), row_writes=tuple(writes)), axes)

    def zero(self, label: str, result: Access) -> None:
        builder = self.builder(result.layout.shape)
        self.map(label, builder, self.write(builder, result, constant(0, self.real)))

    def context_for(self, result: Access, inputs: Mapping[str, Access]) -> Context:
        """In which `Builder.finish` writes, or adds to, `result`."""
        return self.context._replace(
            tensors={**inputs, "dst": result},
            post_ops=_ADDING if result.buffer in self.added else (),
            arithmetic=self.context.arithmetic._replace(result=result.dtype),
        )

    def run(
        self,
        operation: Operation,
        parameters: tuple[Any, ...],
        result: Access,
        inputs: Mapping[str, Access],
    ) -> None:
        """Another operation. Its shapes are not checked, and `result` decides any that is open."""
        self.extend(operation.plan(parameters, self.context_for(result, inputs)))

    def extend(self, plan: Plan) -> None:
        names = {}
        for name, size in plan.temporaries.items():
            names[name] = self._unused(name)
            self.temporaries[names[name]] = size
        for stage in plan.stages:
            assert not isinstance(stage, Loop | AttentionGradients), (
                "its stages would keep the old names"
            )
            accesses = {
                name: each._replace(buffer=names.get(each.buffer, each.buffer))
                for name, each in stage.accesses.items()
            }
            self.stages.append(stage._replace(accesses=accesses))
