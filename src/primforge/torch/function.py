"""What AOTAutograd calls for one of its graphs. It finds or makes the program for each call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from primforge.core.cache import BoundedCache
from primforge.graph.passes import Liberties
from primforge.torch.forms import is_ordinary
from primforge.torch.partitioning import program_for
from primforge.torch.program import Program
from primforge.torch.weights import Packed, Watch

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_PLANNED_AT_ONCE = 32
_CALLS_BEFORE_PLANNING = 16
"""Planning takes as long as many calls. Once a graph has met so many sets of sizes, they may never
recur, as when text is generated, and each further one runs in PyTorch until it has."""


class Function:
    def __init__(
        self, module: Any, kind: str, weights: Sequence[int], liberties: Liberties
    ) -> None:
        """`kind` is "inference", "forward" or "backward". `weights` are places of arguments."""
        self.module, self.kind, self._liberties = module, kind, liberties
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
        packed = self._packed(arguments)
        if packed is None or (program := self._program(arguments, packed)) is None:
            return self.module(*arguments)
        if packed.on_the_gpu is None:
            return program.run(arguments)
        results = packed.on_the_gpu.compared_beside(lambda: program.run(list(arguments)))
        return self(arguments) if packed.on_the_gpu.have_changed else results

    def program(self, arguments: Sequence[Any]) -> Program | None:
        """None for rare sizes, or if some tensor's bytes may not be its values."""
        packed = self._packed(arguments)
        return None if packed is None else self._program(arguments, packed)

    def _packed(self, arguments: Sequence[Any]) -> Packed | None:
        is_plain = _PLAIN.issuperset([type(arguments[at]) for at in self._tensors])
        return self._watch.packed_for(arguments) if is_plain else None

    def _program(self, arguments: Sequence[Any], packed: Packed) -> Program | None:
        tensors = [arguments[at] for at in self._varying]
        forms = [(each.shape, each.stride(), each.dtype, each.is_neg()) for each in tensors]
        key: Hashable = (*forms, *[arguments[at] for at in self._sizes])
        if (program := packed.programs.get(key)) is None:
            # Planning loads kernels and waits for copies, which would spoil a capture.
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return None
            if self._is_rare(key) or not all(is_ordinary(arguments[at]) for at in self._tensors):
                return None
            program = program_for(self.module, arguments, packed, self._liberties)
            packed.programs.put(key, program)
        return program

    def _is_rare(self, key: Hashable) -> bool:
        if len(self._planned) < _PLANNED_AT_ONCE:
            self._planned.add(key)
        if key in self._planned:
            return False
        calls = self._calls.put(key, ((self._calls.get(key) or 0) + 1) % _CALLS_BEFORE_PLANNING)
        return calls != 0
