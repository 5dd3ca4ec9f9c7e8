"""formula: a result whose every element is a function of its position and of tensors read anywhere.

Gathers, padding, scans and the like differ only in that function, so they share one operation.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from primforge.core.dtypes import DTYPES, S64, DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Layout
from primforge.ir.expr import Expr, constant
from primforge.ir.stage import FoldMaths, Plan, Reduce, ReduceKind, reduced
from primforge.maths.conversions import value_type
from primforge.ops.building import Builder, Context
from primforge.ops.indexing import Indexed
from primforge.ops.operation import Operation, Outline, Outlines, row_major

Index: TypeAlias = Expr | int
"""A computed index, or the number of the frame's axis whose position is the index."""


class Frame:
    """What a formula sees. Its axes are the result's, and then those that it reduces."""

    def __init__(self, builder: Builder, rank: int) -> None:
        self._builder, self.rank, self.shape = builder, rank, builder.shape
        self.passes: list[tuple[Reduce, ...]] = []

    def shape_of(self, source: int) -> tuple[int, ...]:
        return self._builder.context.shape(f"src{source}")

    def number(self, value: float, dtype: DType = S64) -> Expr:
        """An argument of the kernel, so that another value compiles nothing."""
        return self._builder.scalar(value, dtype)

    def position(self, axis: int) -> Expr:
        return self._builder.position(axis)

    def read(self, source: int, indices: Sequence[Index], valid: Expr | None = None) -> Expr:
        """An element, or 0 where not `valid`. Elsewhere the indices must lie inside their axes.

        An axis that follows one of the frame's has its size, or 1.
        """
        access = self._builder.context.tensors[f"src{source}"]
        shape = access.layout.shape
        if len(shape) != len(indices) or any(
            isinstance(each, int) and size not in (1, self.shape[each])
            for size, each in zip(shape, indices, strict=True)
        ):
            raise InvalidArgument(
                f"an input of shape {shape} does not fit a result of {self.shape[: self.rank]}. "
                "Check the inputs' shapes against each other."
            )
        if access.layout.is_empty:
            return constant(0, value_type(access.dtype))
        computed = {axis: each for axis, each in enumerate(indices) if isinstance(each, Expr)}
        followers = {each: axis for axis, each in enumerate(indices) if isinstance(each, int)}
        placed = [followers.get(axis) for axis in range(len(self.shape))]
        tensor = Indexed(self._builder, access, list(computed), view=lambda it: it.permute(placed))
        return tensor.at(computed, valid)

    def along(self, source: int, axis: int, index: Index, valid: Expr | None = None) -> Expr:
        """As `read`, of a tensor that lies over the result on every axis but one."""
        return self.read(source, [*range(axis), index, *range(axis + 1, self.rank)], valid)

    def reduce(self, kind: ReduceKind, value: Expr) -> Expr:
        """A pass over the reduced axes. Later passes may use its result."""
        result = reduced(len(self.passes), value.dtype)
        self.passes.append((Reduce(kind, value, result),))
        return result


class Parameters(NamedTuple):
    function: Callable[..., Expr]
    """It takes a `Frame` and the `arguments`. A pickle finds it by its name."""
    arguments: tuple[Hashable, ...]
    shape: tuple[int, ...]
    dtype: str
    reduced: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return self.function.__name__.strip("_").replace("_", " ")


class Formula(Operation):
    name = "formula"
    inputs = ()
    takes_list = True
    takes_post_ops = True

    def parameters(self, *given: Any) -> Parameters:
        return Parameters(*given)

    def results(self, parameters: Parameters, tensors: Outlines) -> dict[str, Outline]:
        _, _, shape, dtype, _ = parameters
        return {"dst": Outline(shape, DTYPES[dtype], row_major(len(shape)))}

    def plan(self, parameters: Parameters, context: Context) -> Plan:
        function, arguments, shape, _, sizes = parameters
        builder, rank = Builder(context, (*shape, *sizes)), len(shape)
        frame, label = Frame(builder, rank), parameters.label

        def view(layout: Layout) -> Layout:
            return layout.spread(shape).permute([*range(rank), *[None] * len(sizes)])

        write = builder.finish(function(frame, *arguments), view)
        if not sizes:
            return Plan((builder.map(label, write),), {})
        maths = FoldMaths(passes=tuple(frame.passes), row_writes=(write,))
        return Plan((builder.fold(label, maths, range(rank, rank + len(sizes))),), {})
