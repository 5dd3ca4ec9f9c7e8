"""The operations that only a graph has: any element-wise maths, alone or before a reduction."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from primforge.core.dtypes import F32, DType
from primforge.core.layout import Arrangement, Layout
from primforge.ir.expr import substitute
from primforge.ir.stage import Access, Fold, FoldMaths, Plan, Write, operand
from primforge.maths.post_ops import Formula, Trace, as_stored, replay
from primforge.ops.building import Builder, Context
from primforge.ops.operation import Operation, Outline, Outlines, row_major
from primforge.ops.sizes import Shape, broadcast, example


def _arrangement(shape: Shape, sources: list[Outline]) -> Arrangement:
    """That of the first among the largest sources, since a broadcast one says little."""
    whole = [each for each in sources if len(each.shape) == len(shape)]
    largest = max(whole, key=lambda each: math.prod(map(example, each.shape)), default=None)
    return Arrangement(largest.arrangement.order) if largest else row_major(len(shape))


class _OfSources(Operation):
    name = "map"
    inputs = ()
    takes_list = True

    def _outline(self, tensors: Outlines, shape: Shape | None = None) -> dict[str, Outline]:
        sources = {name: tensors[name] for name in self.main_names(tensors)}
        if shape is None:
            shape = broadcast([(name, each.shape) for name, each in sources.items()])
        dtype = next((each.dtype for each in sources.values()), F32)
        return {"dst": Outline(shape, dtype, _arrangement(shape, list(sources.values())))}


class TracedMap(_OfSources):
    """A user's function, as `pf.post.custom` records one."""

    def parameters(self, *given: Any) -> tuple[Trace]:
        return (given[0],)

    def results(self, parameters: tuple[Trace], tensors: Outlines) -> dict[str, Outline]:
        return self._outline(tensors)

    def plan(self, parameters: tuple[Trace], context: Context) -> Plan:
        builder = Builder(context, context.shape("dst"))
        sources = [builder.read(name) for name in self.main_names(context.tensors)]
        value = replay(parameters[0], sources, builder.arithmetic, builder.scalar)
        return Plan((builder.map(self.name, builder.finish(value)),), {})


class Mapping(NamedTuple):
    formula: Formula
    mark: Hashable = None
    """What the formula is, for patterns to recognise."""
    shape: tuple[int, ...] | None = None
    """By default, that to which the sources broadcast."""


class FormulaMap(_OfSources):
    def parameters(self, *given: Any) -> Mapping:
        return Mapping(*given)

    def results(self, parameters: Mapping, tensors: Outlines) -> dict[str, Outline]:
        return self._outline(tensors, parameters.shape)

    def plan(self, parameters: Mapping, context: Context) -> Plan:
        builder = Builder(context, context.shape("dst"))
        sources = [builder.read(name) for name in self.main_names(context.tensors)]
        value = parameters.formula.of(sources, builder.scalar)
        return Plan((builder.map(self.name, builder.finish(value)),), {})


class Feeding(NamedTuple):
    operation: Operation
    """Its plan is one `Fold` over the axes of `src`."""
    parameters: tuple[Any, ...]
    formula: Formula
    shape: tuple[int, ...]
    keeps_source: bool = False
    """Whether the formula's value is a result too, named "source"."""
    copy_type: DType | None = None
    """That of a further result, named "copy", which has the values of `dst`."""


class Fed(Operation):
    """Another operation, whose f32 `src` is a formula of the tensors term0, term1 and so on."""

    name = "fed"
    inputs = main = ()

    def _terms(self, names: Any) -> list[str]:
        return [name for name in names if name.startswith("term")]

    def results(self, parameters: Feeding, tensors: Outlines) -> dict[str, Outline]:
        terms, shape = [tensors[name] for name in self._terms(tensors)], parameters.shape
        source = Outline(shape, F32, _arrangement(shape, terms))
        results = parameters.operation.results(parameters.parameters, {**tensors, "src": source})
        if parameters.keeps_source:
            results["source"] = source
        if parameters.copy_type:
            results["copy"] = results["dst"]._replace(dtype=parameters.copy_type)
        return results

    def plan(self, parameters: Feeding, context: Context) -> Plan:
        absent = Access("src", F32, Layout.row_major(parameters.shape))
        inner = context._replace(tensors={**context.tensors, "src": absent})
        (stage,), temporaries = parameters.operation.plan(parameters.parameters, inner)
        assert isinstance(stage, Fold)
        builder = Builder(context, stage.shape)
        builder.accesses.update(stage.accesses)
        builder.scalars.update(stage.scalars)
        terms = [builder.read(name) for name in self._terms(context.tensors)]
        value = as_stored(parameters.formula.of(terms, builder.scalar), F32)
        (name,) = (name for name, each in stage.accesses.items() if each.buffer == "src")
        given, maths = {operand(name, F32): value}, stage.maths
        passes = tuple(
            tuple(each._replace(value=substitute(each.value, given)) for each in reduces)
            for reduces in maths.passes
        )
        writes, row_writes = (
            tuple(Write(each.name, substitute(each.value, given)) for each in listed)
            for listed in (maths.writes, maths.row_writes)
        )
        if parameters.copy_type:
            writes += (Write(builder.add(context.tensors["dst.copy"]), writes[0].value),)
        if parameters.keeps_source:
            writes += (Write(builder.add(context.tensors["dst.source"]), value),)
        del builder.accesses[name]  # Only now, as the builder names an access by their count.
        costly = None if maths.costly is None else substitute(maths.costly, given)
        maths = FoldMaths(passes, writes, row_writes, costly)
        return Plan((builder.fold(stage.label, maths, stage.reduced_axes),), temporaries)


TRACED_MAP, FORMULA_MAP, FED = TracedMap(), FormulaMap(), Fed()
