"""`explain`: which operations of a model run in our kernels, and what the others cost."""

from __future__ import annotations

import functools
import inspect
import operator
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from primforge.torch.compiler import compiled
from primforge.torch.forms import SYMBOLIC
from primforge.torch.function import Function
from primforge.torch.segment import Segment
from primforge.torch.spelling import is_view
from primforge.torch.table import name_of

_TIMED_RUNS = 3
_ITEM = torch.ops.aten._local_scalar_dense.default


class Operation(NamedTuple):
    """All the calls of one operation that run in one place."""

    name: str
    calls: int
    seconds: float
    """What they take together in eager PyTorch."""
    reason: str | None
    """Why they stay in PyTorch; None if they run in our kernels."""


@dataclass
class Explanation:
    """What `explain` returns. Print it."""

    __module__ = "primforge.torch"

    operations: list[Operation] = field(default_factory=list)
    """The costliest first."""
    graphs: list[str] = field(default_factory=list)
    """For each that ran: "inference", "forward" or "backward"."""
    segments: list[str] = field(default_factory=list)
    """The kernels of each stretch that runs without Python."""

    @property
    def share(self) -> float:
        """Of eager PyTorch's time, in the operations that run in our kernels."""
        ours = sum(each.seconds for each in self.operations if each.reason is None)
        return ours and ours / sum(each.seconds for each in self.operations)

    def __str__(self) -> str:
        total = sum(each.seconds for each in self.operations) or 1
        width = max((len(each.name) for each in self.operations), default=0)
        lines = [
            f"{self.share:.1%} of eager's time runs in primforge. "
            f"Graphs: {len(self.graphs)}. Segments: {len(self.segments)}.",
            f"{'':{width}}  calls  eager ms   share  runs in",
        ]
        for name, calls, seconds, reason in self.operations:
            place = "primforge" if reason is None else f"PyTorch: {reason}"
            figures = f"{calls:5}  {seconds * 1e3:8.3f}  {seconds / total:6.1%}"
            lines.append(f"{name:{width}}  {figures}  {place}")
        return "\n".join(lines)


class _Stopwatch(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.seconds: dict[Any, float] = {}

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        _wait()
        started = time.perf_counter()
        result = node.target(*arguments, **keywords)
        _wait()
        seconds = time.perf_counter() - started
        is_work = not isinstance(node.meta.get("val"), SYMBOLIC) or node.target is _ITEM
        if is_work and node.target is not operator.getitem and not is_view(node):
            self.seconds[node] = min(seconds, self.seconds.get(node, seconds))
        return result


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _Timed(Function):
    """It runs its graph in PyTorch, one operation at a time."""

    def __init__(self, explanation: Explanation, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._explanation = explanation

    def __call__(self, arguments: list[Any]) -> Any:
        explanation, program = self._explanation, self.program(arguments)
        stopwatch = _Stopwatch(self.module)
        for _ in range(_TIMED_RUNS):
            results = stopwatch.run(*arguments)
        found = {(each.name, each.reason): each for each in explanation.operations}
        for node, seconds in stopwatch.seconds.items():
            reason = program.reasons.get(node) if program else "a tensor is not a plain one"
            name = name_of(node.target).removeprefix("primforge.torch.rewrites.")
            _, calls, before, _ = found.get((name, reason), (name, 0, 0.0, reason))
            found[name, reason] = Operation(name, calls + 1, before + seconds, reason)
        explanation.operations = sorted(found.values(), key=lambda each: -each.seconds)
        explanation.graphs.append(self.kind)
        steps = program.functions if program else []
        explanation.segments += [each.explain() for each in steps if isinstance(each, Segment)]
        return results


def _differentiate(results: Any) -> None:
    """Run the backward graphs, and leave every `.grad` as it is."""
    outputs = [it for it in tree_leaves(results) if getattr(it, "grad_fn", None) is not None]
    pending = [each.grad_fn for each in outputs]
    seen, leaves = set(pending), []
    while pending:
        step = pending.pop()
        leaves += [step.variable] if hasattr(step, "variable") else []
        before = {each for each, _ in step.next_functions if each is not None} - seen
        pending += before
        seen |= before
    if leaves:
        torch.autograd.grad(outputs, leaves, [*map(torch.ones_like, outputs)], allow_unused=True)


def explain(
    model: Any, /, *inputs: Any, options: Mapping[str, object] | None = None, **keywords: Any
) -> Explanation:
    """Call `model` once, and backward too if a result needs a gradient, timing each operation."""
    explanation = Explanation()
    timed = functools.partial(_Timed, explanation)

    def backend(module: Any, examples: Any) -> Any:
        return compiled(module, examples, options, timed)

    model = getattr(model, "_orig_mod", model)
    # Before PyTorch 2.13, each call counts against the model's limit of recompilations.
    apart = {"isolate_recompiles": True}
    apart = apart if apart.keys() <= inspect.signature(torch.compile).parameters.keys() else {}
    _differentiate(torch.compile(model, backend=backend, **apart)(*inputs, **keywords))
    return explanation
