"""The call of a backward direction, which is made from the forward one that it differentiates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import primforge as pf
from primforge.bench import reference
from primforge.bench.calls import OURS, REFERENCE, Call, Vocabulary
from primforge.bench.cases import Meaningless, Operand
from primforge.bench.problems import Problem
from primforge.bench.reference.conversion import Array
from primforge.bench.syntax.attributes import PostOp

_SAVED, _GRADIENT = "saved_", "diff_"
_RELU = PostOp("eltwise", ("relu", 0.0))


def call_of(problem: Problem) -> Call:
    return (problem.driver.call or (BackwardCall if problem.is_backward else Call))(problem)


class BackwardCall(Call):
    """Its results are the gradients. What it reuses is written by a run of the forward pass."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.with_values(inplace=False) if problem.get("inplace") else problem)
        assert self.case.backward is not None
        self._backward, self._wrt = self.case.backward, self.wanted()
        if self.summed_type:
            raise Meaningless("a backward pass does not know what the post-op sum added")
        if self._dynamic:
            raise Meaningless("a backward pass computes no scales")
        self.forward_inputs, source = self.inputs, next(iter(self.inputs.values()))
        dst = self.case.dst
        if dst.is_open and dst.shape == source.shape and "weights" not in self.inputs:
            dst = replace(dst, tag=source.tag)  # That is what the forward pass would choose.
        saved = {"dst": dst, **self.case.saved}
        self.saved = {_SAVED + field: saved[field] for field in self._reused() if field in saved}
        incoming = replace(dst, fill=self._backward.fill)
        self.inputs = {"diff_dst": incoming, **self.inputs, **self.saved}
        if "saved_dst" in self.saved and not self._backward.needs_source:
            del self.inputs["src"]
        self.results = {_GRADIENT + name: self.case.inputs[name] for name in self._wrt}
        self.overwritten = self._source_in_place() if problem.get("inplace") else None

    def wanted(self) -> tuple[str, ...]:
        return self.problem.wanted(self.case.inputs)

    def _reused(self) -> list[str]:
        """A result that attributes have changed is of no use, unless the last one was a ReLU."""
        fields = [field for field in self._backward.reuses if field != "dst"]
        if self.problem["attr-dropout"] or any(
            name.endswith(("_scale", "_zero_point")) for name in self.inputs
        ):
            return []
        if self._steps:
            return [*fields, "dst"] if self._steps[-1] == _RELU else fields
        return list(self._backward.reuses)

    @property
    def operations(self) -> int:
        return self._backward.operations

    @property
    def read(self) -> list[Operand]:
        unread = () if self._steps else self._backward.unread
        return [each for name, each in self.inputs.items() if name not in unread]

    def _source_in_place(self) -> str:
        if self.leading not in ("diff_src", "diff_query"):
            raise Meaningless("in place, but the source's gradient is not asked for")
        return super()._source_in_place()

    def _backward_keywords(self, tensors: Mapping[str, Any], words: Vocabulary) -> dict[str, Any]:
        keywords = self._keywords(tensors, words)
        keywords.pop("rounding", None)
        seeds = self.problem["attr-rounding-mode"]
        if rounded := [seeds[name] for name in self.results if name in seeds]:
            keywords["rounding"] = words.library.Stochastic(rounded[0])
        if self.saved:
            keywords["saved"] = {
                name.removeprefix(_SAVED): keywords.pop(name) for name in self.saved
            }
        if "src" in self.case.inputs:
            keywords.setdefault("src", None)
        if not keywords["post_ops"]:
            del keywords["post_ops"]
        types = self.outs({name: each.dtype for name, each in self.results.items()})
        return {**keywords, "wrt": self._wrt, "dtype": types}

    def create(self, engine: pf.Engine) -> Any:
        descs = {name: operand.desc(at_creation=True) for name, operand in self.inputs.items()}
        return self._backward.primitive(
            **self._backward_keywords(descs, OURS),
            layout=self.outs({name: each.layout for name, each in self.results.items()}),
            fpmath=self.problem["attr-fpmath"],
            accumulation=self.problem["attr-acc-mode"],
            engine=engine,
        )

    def outs(self, results: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(_GRADIENT): each for name, each in results.items()}

    def run_forward(self, tensors: Mapping[str, pf.Tensor], stream: pf.Stream) -> None:
        inputs = {name: tensors[name] for name in self.forward_inputs}
        forward = self.case.primitive(
            **self._keywords({name: each.desc for name, each in inputs.items()}, OURS),
            save=True,
            out={name.removeprefix(_SAVED): tensors[name] for name in self.saved},
            engine=stream.engine,
        )
        forward(**inputs, stream=stream)

    def expected(
        self, inputs: Mapping[str, Any], old: Array | None
    ) -> dict[str, reference.Expected]:
        found = self._backward.reference(
            **self._backward_keywords(inputs, REFERENCE), **self.leeway
        )
        return {_GRADIENT + name: each for name, each in found.items()}
