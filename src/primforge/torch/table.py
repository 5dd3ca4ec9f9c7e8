"""The table of ATen's operations, and what the function of each works with.

A function takes a `Site` and then all the arguments of the operation's schema, in order, with a
graph's value for each tensor. It returns a value or a tuple of them, or raises `Declined`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from primforge.api.dispatch import float_array
from primforge.core.dtypes import BOOLEAN, DTYPES, F32, F64, DType
from primforge.graph.formulas import fault_among
from primforge.ir.expr import Expr
from primforge.maths.conversions import value_type
from primforge.torch.forms import Form, require

Value: TypeAlias = Any
Spelling = TypeVar("Spelling", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    is_view: bool
    """If PyTorch needs such a result, it takes the view itself."""
    takes_empty: bool
    """Whether a tensor without elements comes as None. Otherwise the operation is declined."""


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, is_view: bool = False, takes_empty: bool = False
) -> Callable[[Spelling], Spelling]:
    def register(function: Spelling) -> Spelling:
        OPERATORS.update(dict.fromkeys(names, Operator(function, is_view, takes_empty)))
        return function

    return register


def name_of(target: Any) -> str:
    """Such as "add.Tensor" or "relu". Outside ATen, it begins with a namespace."""
    if isinstance(target, str) or hasattr(target, "_schema"):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__name__', target)}"


def dtype_of(value: Value) -> DType:
    return DTYPES[value.dtype]


def real_type(dtype: DType) -> DType:
    return F64 if dtype is F64 else F32


def is_number(value: object) -> bool:
    return isinstance(value, bool | int | float)


class Check(NamedTuple):
    """Indices that only a kernel sees. `fault` is one that is out of range, if any is."""

    fault: Value
    operation: str
    allowed: range


class Site:
    """One node, as it is being spelt in a graph."""

    def __init__(self, graph: Any, name: str, forms: Sequence[Form | None]) -> None:
        self.graph, self.name = graph, name
        self.forms = forms
        """Of each result. It is None for one that nothing uses."""
        self.checks: list[Check] = []

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]

    @property
    def result(self) -> Form:
        require(self.forms[0], "its first result is not used")
        assert self.forms[0] is not None
        return self.forms[0]

    def wants(self, *results: int) -> bool:
        return any((form := self.forms[at]) is not None and not form.is_empty for at in results)

    def number(self, value: Any, dtype: DType) -> Value:
        """A Python number as a constant, in the type that arithmetic on `dtype` is done in."""
        if not is_number(value):
            return value
        if dtype.is_float:
            return self.graph.constant(float_array(float(value), real_type(dtype)))
        value = bool(value) if dtype is BOOLEAN else value
        require(dtype.lowest <= value <= dtype.highest, "a number does not fit the tensor's type")
        return self.graph.constant(np.array(value, dtype.numpy))

    def cast(self, x: Value, dtype: DType) -> Value:
        source = dtype_of(x)
        if source is dtype:
            return x
        if dtype is BOOLEAN:
            return self.map("is not zero", lambda x: x != 0, [x], dtype)
        if dtype.is_float:
            return self.graph.reorder(x, dtype=dtype.name)
        require(not source.is_float, "each device has its own rule for floats out of range")
        return self.map(("cast", dtype.name), lambda x: x.cast(value_type(dtype)), [x], dtype)

    def map(
        self, key: Hashable, function: Callable[..., Expr], operands: Sequence[Value], dtype: DType
    ) -> Value:
        key = key if isinstance(key, tuple) else (key,)
        return self.graph._map(key, function, list(operands), dtype.name)

    def check_indices(self, indices: Value, allowed: range) -> None:
        require(indices.dtype in ("s32", "s64"), "its indices are a mask")
        self.checks.append(Check(fault_among(self.graph, indices, allowed), self.kind, allowed))
