"""A driver's case with the problem's attributes: all the tensors and keywords of one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import primforge as pf
from primforge.bench import fills, reference
from primforge.bench.cases import Meaningless, Operand, masked, transposed
from primforge.bench.problems import Problem
from primforge.bench.reference.conversion import Array
from primforge.bench.reference.estimate import Estimate
from primforge.bench.syntax.attributes import POLICIES, Mask, PostOp, Quantization, Spread
from primforge.bench.syntax.values import Shape
from primforge.core.dtypes import DTYPES, U8

_LACKING = {
    "backward": "a backward pass",
}


class Vocabulary(NamedTuple):
    """primforge and the reference have the same attributes under names of their own."""

    post_ops: Mapping[str, Callable[..., Any]]
    library: Any


OURS = Vocabulary(
    {kind: getattr(pf.post, kind) for kind in ("sum", "eltwise", "binary", "prelu")}, pf
)
REFERENCE = Vocabulary(
    {kind: getattr(reference, kind.title()) for kind in OURS.post_ops}, reference
)


class Call:
    """Making one allocates nothing, so that a problem of any size is refused quickly."""

    def __init__(self, problem: Problem) -> None:
        for choice in problem.choices.values():
            if choice.feature and choice.feature not in problem.driver.features:
                raise pf.Unsupported(f"{_LACKING[choice.feature]} is not implemented")
        self.problem, self.case = problem, problem.driver.build(problem)
        self.inputs = dict(self.case.inputs)
        self.results = {"dst": self.case.dst, **self.case.saved}
        self.forward_inputs: Mapping[str, Operand] = {}
        self.saved: Mapping[str, Operand] = {}
        """Those of `inputs` that `run_forward` writes, from `forward_inputs`."""
        self.added_to: tuple[str, ...] = ()
        """The results that are accumulated. `expected` finds "old <name>" among its inputs."""
        self.leeway: Mapping[str, Any] = {}
        """The case's, once the kernel is known."""
        self._steps: list[PostOp] = []
        self._dynamic: dict[str, Any] = {}
        self._add_quantization("scale", problem["attr-scales"], fills.powers)
        self._add_quantization("zero_point", problem["attr-zero-points"], fills.steps(2))
        for step in (*self.case.post_ops, *problem["attr-post-ops"]):
            self._add_post_op(step)
        if (dropout := problem["attr-dropout"]) and dropout.tag != "undef":
            self.results["mask"] = Operand(self.case.dst.shape, "u8", dropout.tag)
        self.overwritten = self._source_in_place() if problem.get("inplace") else None

    @property
    def leading(self) -> str:
        """The name of the main result."""
        return next(iter(self.results))

    @property
    def operations(self) -> int:
        return self.case.operations

    @property
    def read(self) -> list[Operand]:
        """The tensors whose values the call needs."""
        return [*self.inputs.values(), *[self.case.dst] * bool(self.summed_type)]

    @property
    def summed_type(self) -> str | None:
        """The type as which a sum among the post-ops reads the result's old values."""
        types = [
            step.parameters[2] or self.case.dst.dtype for step in self._steps if step.kind == "sum"
        ]
        return str(types[0]) if types else None

    def _shape(self, whose: str, mask: Mask, shape: Shape) -> Shape:
        bits = mask if isinstance(mask, int) else self.case.masks.get((whose, mask), POLICIES[mask])
        return masked(shape, bits)

    def _add_quantization(
        self, kind: str, entries: Mapping[str, Quantization], fill: fills.Fill
    ) -> None:
        for argument, (mask, value, dtype, groups) in entries.items():
            if mask in ("mx", "dynamic_fp"):
                self._add_computed_scale(f"{argument} {kind}", mask, dtype, groups)
                continue
            first = next(iter(self.case.inputs))
            ours = {"wei": "weights", "val": "value", "src": first}
            name = ours.get(argument, argument.removeprefix("m"))
            tensor = self.case.dst if name == "dst" else self.case.inputs.get(name)
            if tensor is None:
                raise pf.InvalidArgument(
                    f"--{self.problem.driver.name} has no argument {argument} to give a "
                    f"{kind.replace('_', ' ')}. Leave it out."
                )
            filters = self.case.filters if name == "weights" else None
            turn = transposed if name in self.case.transposed else tuple
            whole = turn((filters or tensor).shape)
            shape = turn(_grouped(self._shape(name, mask, whole), groups, argument))
            operand = Operand(filters.our_shape(shape) if filters else shape, dtype, fill=fill)
            if value is not None:
                operand = Operand((), dtype, fill=fills.constant(value))
            if (name, kind) == ("src", "scale") and self.case.scales_result:
                self.inputs[f"post{len(self._steps)}"] = operand
                self._steps.append(PostOp("binary", ("mul",)))
            else:
                self.inputs[f"{name}_{kind}"] = operand

    def _add_computed_scale(self, whose: str, mask: Mask, dtype: str, groups: Shape) -> None:
        if whose != "dst scale" or (mask == "mx") != (dtype == "e8m0"):
            raise pf.InvalidArgument(
                f"the {whose.replace('_', ' ')} is {mask} in {dtype}: only the scale of dst can be "
                "computed, as mx in e8m0 or as dynamic_fp in another type. Try dst:mx:e8m0:1x32."
            )
        shape = self.case.dst.shape
        group = [
            -1 if size == 1 else each for size, each in zip(shape[::-1], groups[::-1], strict=False)
        ][::-1]
        self._dynamic = {"group": group, "scale_dtype": dtype}
        self.results["scale"] = Operand(_grouped(shape, groups, "dst"), dtype)

    def _add_post_op(self, step: PostOp) -> None:
        if step.kind == "dw":
            raise pf.InvalidArgument(
                "only --conv takes the post-op dw, and only once. Leave it out."
            )

        def add(name: str, spread: Spread, fill: fills.Fill) -> None:
            shape = self._shape(step.kind, spread.mask, self.case.dst.shape)
            if spread is step.operand and step.kind == "binary" and spread.mask in (0, "common"):
                spread = spread._replace(tag="any") if self.case.lone_operand else spread
                shape = self.case.lone_operand or shape
            self.inputs[name] = Operand(shape, spread.dtype, spread.tag, spread.strides, fill)

        name = f"post{len(self._steps)}"
        if step.operand is not None:
            add(name, step.operand, fills.powers if step.kind == "prelu" else fills.nonzero(4))
        if step.condition is not None:
            add(f"{name}_condition", step.condition, fills.flags)
        self._steps.append(step)

    def _source_in_place(self) -> str:
        (name, source), dst = next(iter(self.inputs.items())), self.results[self.leading]
        if DTYPES[source.dtype].bits != DTYPES[dst.dtype].bits:
            raise Meaningless(f"in place, but from {source.dtype} to {dst.dtype}, of another size")
        if source.shape != dst.shape:
            raise Meaningless("in place, but the source is smaller than the result")
        if source.is_open:
            source = replace(source, tag="abx" if dst.is_open else dst.tag, strides=dst.strides)
        result = replace(source, dtype=dst.dtype)
        if not dst.is_open and result.desc() != dst.desc():
            raise Meaningless("in place, but from one layout to another")
        self.inputs[name], self.results[self.leading] = source, result
        return name

    def _keywords(self, tensors: Mapping[str, Any], words: Vocabulary) -> dict[str, Any]:
        keywords = {name: each for name, each in tensors.items() if not name.startswith("post")}
        if "src0" in keywords:
            names = list(self.case.inputs)
            keywords["srcs"] = [keywords.pop(name) for name in names]
            for kind in ("scale", "zero_point"):
                entries = [keywords.pop(f"{name}_{kind}", None) for name in names]
                if any(each is not None for each in entries):
                    keywords[f"src_{kind}"] = entries
        keywords["post_ops"] = []
        for number, step in enumerate(self._steps):
            name = f"post{number}"
            operands = [tensors[name]] if name in tensors else []
            more = {"condition": tensors[f"{name}_condition"]} if step.condition else {}
            keywords["post_ops"].append(
                words.post_ops[step.kind](*step.parameters, *operands, **more)
            )
        if self._dynamic:
            keywords["dst_scale"] = words.library.Dynamic(**self._dynamic)
        if dropout := self.problem["attr-dropout"]:
            keywords["dropout"] = words.library.Dropout(*dropout[:3])
        if (seed := self.problem["attr-rounding-mode"].get("dst")) is not None:
            keywords["rounding"] = words.library.Stochastic(seed)
        return {**keywords, **self.case.parameters}

    def create(self, engine: pf.Engine) -> Any:
        descs = {name: operand.desc(at_creation=True) for name, operand in self.inputs.items()}
        types = {name: operand.dtype for name, operand in self.results.items()}
        layouts = {name: operand.layout for name, operand in self.results.items()}
        results: dict[str, Any] = {"dtype": types["dst"], "layout": layouts["dst"]}
        if len(self.results) > 1:
            results = {"dtype": types, "layout": layouts, "save": True}
        return self.case.primitive(
            **self._keywords(descs, OURS),
            **results,
            fpmath=self.problem["attr-fpmath"],
            accumulation=self.problem["attr-acc-mode"],
            engine=engine,
        )

    def outs(self, results: Mapping[str, Any]) -> Any:
        """As `out=` takes them."""
        return results if len(results) > 1 else results["dst"]

    def run_forward(self, tensors: Mapping[str, pf.Tensor], stream: pf.Stream) -> None:
        """Write `saved`, which only a backward pass has."""

    def expected(
        self, inputs: Mapping[str, Any], old: Array | None
    ) -> dict[str, reference.Expected]:
        """Every result, from the inputs' values and those that a sum finds in `dst`."""
        keywords = {**self._keywords(inputs, REFERENCE), **self.leeway}
        found = {"dst": self.case.reference(**keywords, dtype=self.case.dst.dtype, out=old)}
        found |= found["dst"].computed
        if self.case.saved:
            found |= self.case.saved_reference(inputs)
        if "mask" in self.results:
            work = found["dst"].estimate.work
            kept = reference.dropout_mask(self.case.dst.shape, keywords["dropout"], work.scalar)
            found["mask"] = reference.Expected(Estimate.of(kept, work), U8)
        return found


def _grouped(shape: Shape, groups: Shape, argument: str) -> Shape:
    """Groups belong to the last axes, and count only along those of the mask."""
    groups = groups[1:] if len(shape) == 1 and groups[:-1] == (1,) else groups  # A vector's log.
    extents = (1,) * (len(shape) - len(groups)) + groups
    pairs = list(zip(shape, extents, strict=False))
    if len(groups) > len(shape) or any(size != 1 and size % extent for size, extent in pairs):
        raise pf.InvalidArgument(
            f"the groups of {argument} are {groups}, and its mask covers {shape}: each must "
            "divide the size of its axis. Choose other groups."
        )
    return tuple(size if size == 1 else size // extent for size, extent in pairs)
