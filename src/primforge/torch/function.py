"""What AOTAutograd calls for one of its graphs. It finds or makes the program for each call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from primforge.torch.forms import is_ordinary
from primforge.torch.partitioning import program_for
from primforge.torch.program import Program
from primforge.torch.weights import Watch

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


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

    def __call__(self, arguments: list[Any]) -> Any:
        if (program := self.program(arguments)) is None:
            return self.module(*arguments)
        return program.run(arguments)

    def program(self, arguments: Sequence[Any]) -> Program | None:
        """None if some tensor's memory may not be its values, as with a subclass."""
        tensors = [arguments[at] for at in self._varying]
        if not _PLAIN.issuperset([type(arguments[at]) for at in self._tensors]):
            return None
        forms = [(each.shape, each.stride(), each.dtype, each.is_neg()) for each in tensors]
        key: Hashable = (*forms, *[arguments[at] for at in self._sizes])
        packed = self._watch.packed_for(arguments)
        if (program := packed.programs.get(key)) is None:
            if not all(is_ordinary(arguments[at]) for at in self._tensors):
                return None
            program = program_for(self.module, arguments, packed, self._winograd)
            packed.programs.put(key, program)
        return program
