"""From Dynamo's graph to functions. AOTAutograd frees it of mutation, and differentiates it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from primforge.core import checks
from primforge.graph.passes import Liberties
from primforge.torch import rewrites
from primforge.torch.function import Function
from primforge.torch.weights import packable

_OPTIONS = ("pack_weights", "winograd")


def backend(
    module: Any,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Any:
    """What `torch.compile` calls for each graph. The modes are Inductor's, and change nothing."""
    return compiled(module, examples, options, Function)


def compiled(
    module: Any,
    examples: Sequence[Any],
    options: Mapping[str, object] | None,
    function: Callable[..., Function],
) -> Any:
    chosen = dict.fromkeys(_OPTIONS, True)
    for name, value in (options or {}).items():
        chosen[checks.choice(name, "a key of options", _OPTIONS)] = checks.flag(value, name)

    def compile_graph(kind: str, graph: Any, _: Sequence[Any]) -> Function:
        is_inference = kind == "inference"
        weights = packable(graph, _lasting()) if is_inference and chosen["pack_weights"] else []
        liberties = Liberties(is_inference and chosen["winograd"], skips_roundings=is_inference)
        return function(graph, kind, weights, liberties)

    rewrites.keep_attention_whole(module)
    return aot_autograd(
        inference_compiler=functools.partial(compile_graph, "inference"),
        fw_compiler=functools.partial(compile_graph, "forward"),
        bw_compiler=functools.partial(compile_graph, "backward"),
        partition_fn=rewrites.forward_and_backward,
        decompositions=rewrites.decompositions(),
    )(module, examples)


def _lasting() -> set[int]:
    """The places of the parameters and buffers that the graph does not itself change."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if facts is None or facts.tokens:
        return set()
    return {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}
