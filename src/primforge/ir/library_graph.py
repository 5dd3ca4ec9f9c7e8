"""Work for cuDNN, as plain data: tensors in memory, and the operations that join them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from primforge.core.dtypes import DType


class Edge(NamedTuple):
    """A tensor of the graph: one of its `tensors`, or one that only passes between operations."""

    name: str


class Member(NamedTuple):
    """A member of one of the library's enumerations."""

    enumeration: str
    name: str


class GraphTensor(NamedTuple):
    """The launch has an argument of this name: an address that is a multiple of 16, or a number."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_number: bool = False
    """An f32 that is passed by value, so that another needs no new plan."""


class GraphOperation(NamedTuple):
    method: str
    """As cuDNN's front end names it, and likewise the parameters."""
    parameters: tuple[tuple[str, Hashable], ...]
    """Each an `Edge`, a `Member`, a `DType`, a tuple of numbers or a plain value."""
    results: tuple[str, ...]


class Element(NamedTuple):
    tensor: str
    offset: int
    value: str
    """As `float` reads it: a NaN itself would make two descriptions unequal."""


class Trial(NamedTuple):
    """What a plan must make of tensors that are zeros but for a few elements."""

    given: tuple[Element, ...] = ()
    expected: tuple[Element, ...] = ()


class LibraryGraph(NamedTuple):
    """Its launch also has the arguments "workspace" and "workspace_bytes"."""

    tensors: tuple[GraphTensor, ...]
    """Those that an operation names as a result are written, and the others read."""
    operations: tuple[GraphOperation, ...]
    accumulator: DType
    """Of sums, and of the tensors between operations."""
    barred: tuple[str, ...]
    """The library's numerical notes that rule a plan out."""
    required: tuple[str, ...] = ()
    """Those that a plan must have."""
    trial: Trial = Trial()
