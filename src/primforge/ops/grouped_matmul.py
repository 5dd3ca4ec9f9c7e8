"""matmul of grouped tensors: a batch of products, each of which has only its own rows or depth.

Every tensor is seen with the groups for a first axis, along which the grouped ones stand still. So
scales, bias and post-ops broadcast as in any batch, and one with three axes varies by group.
"""

from __future__ import annotations

from typing import Any

from primforge.core.dtypes import INDEX, S32, DType
from primforge.core.errors import InvalidArgument
from primforge.core.layout import Dimension, Layout
from primforge.ir.stage import Contraction, Groups, Packable, Plan
from primforge.ops.building import Context
from primforge.ops.matmul import Matmul, product_outline
from primforge.ops.operation import Outline, Outlines
from primforge.ops.sizes import Size, agree

BY_ROWS, BY_DEPTH = 0, 1
"""The grouped axis of `src`, which is the operation's parameter."""
_VARYING = ("src_", "weights_", "dst_", "post")


def _check_count(name: str, tensor: Outline, groups: Size, way_out: str) -> None:
    if tensor.shape[0] != 1 and not agree(tensor.shape[0], groups):
        raise InvalidArgument(
            f"{name} is {tensor.shape} and there are {groups} groups: its first size must be their "
            f"number, or 1. {way_out}"
        )


def _of_one_group(axis: int, tensors: Outlines) -> dict[str, Outline]:
    """Without the axis of the groups, where the rest must broadcast to a tensor that has none."""
    found, (groups,) = dict(tensors), tensors["ends"].shape
    lacking = ("src_", "weights_") if axis == BY_DEPTH else ("src_", "dst_", "bias", "post")
    for name, tensor in tensors.items():
        if name == "bias" and axis == BY_ROWS and len(tensor.shape) == 2:
            _check_count(
                name, tensor, groups, "For a bias by row, use pf.post.binary('add', bias)."
            )
            found[name] = tensor._replace(shape=tensor.shape[1:])
        elif name.startswith(lacking) and len(tensor.shape) == 3:
            _check_count(name, tensor, groups, "Only an operand with three axes varies by group.")
            found[name] = tensor._replace(shape=tensor.shape[1:])
    return found


class GroupedMatmul(Matmul):
    internal = ("ends",)

    def parameters(self, *given: Any) -> tuple[Any, ...]:
        (axis,) = given
        if type(axis) is not int or axis not in (BY_ROWS, BY_DEPTH):
            raise InvalidArgument("the grouped axis must be 0 or 1")
        return (axis,)

    def outline(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        if (
            len(tensors["ends"].shape) != 1
            or tensors["ends"].dtype is not S32
            or tensors["ends"].shape == (0,)
        ):
            raise InvalidArgument("ends must be one row of s32")
        seen = _of_one_group(parameters[0], tensors)
        try:
            return super().outline(parameters, seen)
        except InvalidArgument as error:
            # The rules of a dense product know only one group's part, and nothing of the others.
            name = str(error).partition(" ")[0]
            if name in seen and seen[name] is not tensors[name]:
                error.args = (f"{name} is {tensors[name].shape}, so one group's {error}",)
            elif name in seen and name.startswith(_VARYING) and len(seen[name].shape) < 3:
                error.args = (f"{error} To vary by group, give it three axes, as in (G, 1, N).",)
            raise

    def results(self, parameters: Any, tensors: Outlines) -> dict[str, Outline]:
        source, weights, (groups,) = (tensors[name].shape for name in ("src", "weights", "ends"))
        given = f"src is {source} and weights is {weights}, in {groups} groups"
        if parameters[0] == BY_DEPTH:
            if len(source) != 2 or len(weights) != 2 or not agree(source[1], weights[0]):
                raise InvalidArgument(
                    f"{given} along the axis that is summed: they must be (M, K) and (K, N). "
                    "For a matrix of weights for each group of rows, group src along axis 0."
                )
            return product_outline((groups, source[0], weights[1]), tensors)
        if (
            len(source) != 2
            or len(weights) != 3
            or not agree(weights[0], groups)
            or not agree(source[1], weights[1])
        ):
            raise InvalidArgument(
                f"{given} of rows: weights must be ({groups}, {source[-1]}, N), a matrix for each "
                "group. If they are (groups, out, in), swap their last two axes."
            )
        return product_outline((source[0], weights[2]), tensors)

    def packable(self, parameters: Any, tensors: Outlines, real: DType) -> dict[str, Packable]:
        """A group along the depth may start inside a word, so those weights are left alone."""
        return (
            super().packable(parameters, tensors, real)
            if len(tensors["weights"].shape) == 3
            else {}
        )

    def plan(self, parameters: Any, context: Context) -> Plan:
        (axis,), ends, tensors = parameters, context.tensors["ends"], dict(context.tensors)
        (count,) = ends.layout.shape
        for name, access in context.tensors.items():
            layout = access.layout
            if name == "bias" and axis == BY_ROWS and len(layout.shape) == 2:
                tensors[name] = access._replace(layout=layout.permute((0, None, 1)))
            elif name in ("src", "weights", "dst") or access.buffer == "dst":
                tensors[name] = access._replace(layout=layout.spread((count, *layout.shape[-2:])))
        plan, stages = super().plan((), context._replace(tensors=tensors)), []
        for stage in plan.stages:
            assert isinstance(stage, Contraction)
            across = ends.layout.permute((0, None, None, None)).spread(stage.shape)
            accesses = {**stage.accesses, "ends": ends._replace(layout=across)}
            for name, access in stage.accesses.items():
                if access.dtype is INDEX and axis == BY_ROWS:  # It counts the result's elements.
                    dimensions = Dimension(count, 0), *access.layout.dimensions[1:]
                    accesses[name] = access._replace(layout=Layout(dimensions))
            groups = Groups(1 if axis == BY_ROWS else 3, "ends")
            stages.append(stage._replace(accesses=accesses, groups=groups))
        return plan._replace(stages=tuple(stages))
