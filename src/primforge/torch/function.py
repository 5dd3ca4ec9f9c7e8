"""What AOTAutograd calls for one of its graphs. It finds or makes the program for each call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from primforge.core.cache import BoundedCache
from primforge.torch.forms import is_ordinary
from primforge.torch.partitioning import program_for
from primforge.torch.program import Program
from primforge.torch.weights import Watch

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_PLANNED_AT_ONCE = 32
_CALLS_BEFORE_PLANNING = 16
"""Planning takes as long as many calls. Once a graph has met so many sets of sizes, they may never
recur, as when text is generated, and each further one runs in PyTorch until it has."""


class Function:
    def __init__(self, module: Any, kind: str, weights: Sequence[int], winograd: bool) -> None:
        """`kind` is "inference", "forward" or "backward". `weights` are places of arguments."""
        self.module, self.kind, self._winograd = module, kind, winograd
        self._boxed_call = True  # AOTAutograd then passes one list, and lets us empty it.
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._tensors = [at for at, each in enumerate(traced) if is_ordinary(each)]
        # Dynamo's guards hold a weight to its shape and strides.
        self._varying = sorted({*self._tensors} - {*weights})
        self._sizes = [at for at, each in enumerate(traced) if isinstance(each, torch.SymInt)]
        self._watch = Watch(weights)
        self._planned: set[Hashable] = set()
        self._calls: BoundedCache[int] = BoundedCache(4096)

    def __call__(self, arguments: list[Any]) -> Any:
        if (program := self.program(arguments)) is None:
            return self.module(*arguments)
        return program.run(arguments)

    def program(self, arguments: Sequence[Any]) -> Program | None:
        """None for rare sizes, or if some tensor's bytes may not be its values."""
        tensors = [arguments[at] for at in self._varying]
        if not _PLAIN.issuperset([type(arguments[at]) for at in self._tensors]):
            return None
        forms = [(each.shape, each.stride(), each.dtype, each.is_neg()) for each in tensors]
        key: Hashable = (*forms, *[arguments[at] for at in self._sizes])
        packed = self._watch.packed_for(arguments)
        if (program := packed.programs.get(key)) is None:
            if self._is_rare(key) or not all(is_ordinary(arguments[at]) for at in self._tensors):
                return None
            program = program_for(self.module, arguments, packed, self._winograd)
            packed.programs.put(key, program)
        return program

    def _is_rare(self, key: Hashable) -> bool:
        if len(self._planned) < _PLANNED_AT_ONCE:
            self._planned.add(key)
        if key in self._planned:
            return False
        calls = self._calls.put(key, ((self._calls.get(key) or 0) + 1) % _CALLS_BEFORE_PLANNING)
        return calls != 0
