"""The backend of `torch.compile(model, backend="primforge")`."""

import torch

from primforge.torch.compiler import backend
from primforge.torch.explanation import Explanation, explain

__all__ = ["Explanation", "backend", "explain"]

# PyTorch finds an installed primforge by its entry point, and refuses to register a name twice.
if "primforge" not in torch.compiler.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(backend, name="primforge")
