"""Compiled PyTorch beside eager PyTorch. Import it only once PyTorch is known to be there."""

import contextlib
import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import primforge.torch  # noqa: F401
from primforge.torch import function
from primforge.torch.segment import Segment
from primforge.torch.table import name_of


def compiled(model, **keywords):
    return torch.compile(model, backend="primforge", **keywords)


class Plans(list):
    """The graphs that were planned, each with its program."""

    @property
    def left(self):
        """The names of the operations that stay in PyTorch."""
        return {name_of(node.target) for _, program in self for node in program.reasons}

    @property
    def taken(self):
        nodes = (it for graph, program in self for it in graph.nodes if it not in program.reasons)
        return {name_of(node.target) for node in nodes}

    def segments(self, number=-1):
        return [each for each in self[number][1].functions if isinstance(each, Segment)]


@contextlib.contextmanager
def recorded():
    plans, original = Plans(), function.program_for

    def program_for(module, *arguments):
        plans.append((module.graph, original(module, *arguments)))
        return plans[-1][1]

    torch.compiler.reset()
    with mock.patch.object(function, "program_for", program_for):
        yield plans


def assert_close(found, wanted, tolerance=1e-5):
    """Floats to a share of the largest, and all else exactly."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        bound = 0
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.numel():
            bound = tolerance * float(theirs.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)


def everything_of(model, inputs, wrap=lambda model: model):
    """The results, gradients and final state of one call on copies."""
    model, inputs = copy.deepcopy((model, inputs))
    torch.manual_seed(0)
    results = wrap(model)(*inputs)
    state = list(model.state_dict(keep_vars=True).values()) if hasattr(model, "state_dict") else []
    leaves = [each for each in (*inputs, *state) if getattr(each, "requires_grad", False)]
    outputs = [each for each in tree_leaves(results) if getattr(each, "requires_grad", False)]
    incoming = [torch.randn(each.shape).to(each.device, each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, leaves, incoming) if outputs else []
    return results, gradients, inputs, state


def assert_agrees(model, *inputs, tolerance=1e-5, **keywords):
    found = everything_of(model, inputs, lambda model: compiled(model, **keywords))
    assert_close(found, everything_of(model, inputs), tolerance)
