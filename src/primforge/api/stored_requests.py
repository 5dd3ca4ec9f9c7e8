"""The request in a pickled primitive, held to the rules that its constructor applied.

A broken rule raises any exception, which the caller reports as a damaged pickle.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from primforge.api.request import (
    MAX_POST_OPS,
    MAX_SOURCES,
    Request,
    by_field,
    layout_entry,
    permission,
)
from primforge.api.stored_steps import stored_post_op
from primforge.core import checks
from primforge.core.dtypes import parse_dtype
from primforge.maths.post_ops import PostOp
from primforge.ops.dynamic_scales import scaling_of
from primforge.ops.operation import DROPOUT, RANDOM, Operation


def _check_names(
    operation: Operation, names: Collection[Any], post_ops: tuple[PostOp, ...]
) -> None:
    """A tensor under a name that no stage reads would be left out of the result in silence."""
    if any(type(name) is not str for name in names):
        raise ValueError("the names of its tensors must be text")
    main = operation.main_names(names)
    numbered = [f"src{number}" for number in range(min(len(main), MAX_SOURCES))]
    if operation.takes_list and (not main or main != numbered):
        raise ValueError("its sources are not numbered from 0")
    operands = [f"post{n}{suffix}" for n, step in enumerate(post_ops) for suffix in step.suffixes]
    quantization = [f"{name}_{kind}" for name in (*main, "dst") for kind in ("scale", "zero_point")]
    required = {*main, *operands, *operation.internal}
    required.update(DROPOUT if any(name in names for name in DROPOUT) else ())
    if missing := required.difference(names):
        raise ValueError(f"it lacks the tensor {min(missing)}")
    if stray := set(names).difference(required, quantization, operation.inputs, RANDOM):
        raise ValueError(f"{operation.name} has no tensor {min(stray)!r}")


def stored_request(operation: Operation, state: dict[str, Any]) -> Request:
    parameters, steps, tensors = state["parameters"], state["post_ops"], state["tensors"]
    if (type(parameters), type(steps), type(tensors)) != (tuple, tuple, dict):
        raise ValueError("its parameters, post-ops or tensors are of the wrong type")
    if len(steps) > MAX_POST_OPS:
        raise ValueError(f"it has more than {MAX_POST_OPS} post-ops")
    post_ops = tuple([stored_post_op(*step[:4]) for step in steps])
    _check_names(operation, tensors, post_ops)
    parameters, permissions = operation.parameters(*parameters), state.get("permissions", ())
    permissions = map(checks.stored_items, checks.stored_items(permissions))
    if (scaling := state.get("scaling") or None) and tensors.keys() & {
        "dst_scale",
        "dst_zero_point",
    }:
        raise ValueError("its result's scale is both given and computed")
    return Request(
        operation,
        parameters,
        tuple(tensors),
        post_ops,
        tuple([(field, parse_dtype(name)) for field, name in by_field(state["dtypes"]).items()]),
        tuple([layout_entry(*pair) for pair in by_field(state["layouts"]).items()]),
        checks.flag(state.get("save", False), "save") or operation.saves(parameters),
        tuple([pair for each in permissions for pair in permission(*each)]),
        scaling and scaling_of(*checks.stored_items(scaling)),
    )
