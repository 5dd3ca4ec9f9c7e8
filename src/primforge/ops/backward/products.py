"""The gradients of matmul and inner_product: products again, in which the axes change roles.

An axis along which an input was broadcast joins the depth of its gradient, so nothing is summed
afterwards, and the result is rounded once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from primforge.core.layout import Arrangement, Dimension, Layout
from primforge.ir.stage import Access, Window
from primforge.ops.backward.convolution import sum_for_bias, sum_over_pixels
from primforge.ops.backward.operation import Backward, Wanted
from primforge.ops.building import copy_stage
from primforge.ops.inner_product import InnerProduct
from primforge.ops.matmul import Matmul
from primforge.ops.steps import Steps, seen_as

_FEW_RESULTS = 128 * 128
_LONG_DEPTH = 2048
"""With so few results and such a depth, only cutting the sums can keep many cores busy."""

_Runs = Sequence[Sequence[int]]
"""For each axis of a matrix or of its batch, the axes that it is made of, outermost first."""


def _joined(layout: Layout, runs: _Runs) -> Layout | None:
    """With each run as one axis, if it has one stride. Axes in no run have a single element."""
    dimensions = []
    for run in runs:
        own = [layout.dimensions[axis] for axis in run]
        own = [each for each in own if each.size != 1 or each.blocks]
        joined = own.pop() if own else Dimension(1, 0)
        for each in reversed(own):
            is_even = each.stride == joined.size * joined.stride
            if not layout.is_empty and (each.blocks or joined.blocks or not is_even):
                return None
            joined = Dimension(each.size * joined.size, joined.stride)
        dimensions.append(joined)
    others = [axis for axis in range(len(layout.shape)) if not any(axis in run for run in runs)]
    return Layout(tuple(dimensions), layout.permute(others).first_element().offset)


def _stand_in(steps: Steps, access: Access, runs: _Runs, is_result: bool = False) -> Access:
    """A temporary in which the runs can be joined. It is contiguous along the same one."""
    shape, order = access.layout.shape, access.layout.memory_order()
    ranked = sorted(runs, key=lambda run: max(map(order.index, run), default=0))
    axes = [axis for run in ranked for axis in run]
    axes = [axis for axis in order if axis not in axes] + axes
    kept = steps.temporary("joined axes", shape, None if is_result else access.dtype)
    return kept._replace(layout=Arrangement(tuple(axes)).layout(shape))


def _as_matrices(steps: Steps, access: Access, runs: _Runs) -> Access:
    if _joined(access.layout, runs) is None:
        source, access = access, _stand_in(steps, access, runs)
        steps.stages.append(copy_stage("join axes", source, access))
    layout = _joined(access.layout, runs)
    assert layout is not None
    return access._replace(layout=layout)


def _contract(
    steps: Steps,
    label: str,
    tensors: tuple[Access, Access, Access],
    rows: Sequence[int],
    columns: Sequence[int],
    depth: Sequence[int],
) -> None:
    """The result and both sides have one rank. Any axis that is not named is of the batch."""
    result, left, right = tensors
    rows, columns = (sorted(run, key=result.layout.memory_order().index) for run in (rows, columns))
    larger = max(left, right, key=lambda each: math.prod(each.layout.shape))
    depth = sorted(depth, key=larger.layout.memory_order().index)
    named = {*rows, *columns, *depth}
    batch = [[axis] for axis in range(len(result.layout.shape)) if axis not in named]
    left = _as_matrices(steps, left, [*batch, rows, depth])
    right = _as_matrices(steps, right, [*batch, depth, columns])
    runs, written = [*batch, rows, columns], result
    if _joined(result.layout, runs) is None:
        written = _stand_in(steps, result, runs, is_result=True)
    _multiply(steps, label, _as_matrices(steps, written, runs), left, right)
    if written is not result:
        builder = steps.builder(result.layout.shape)
        steps.map(label, builder, steps.write(builder, result, steps.read(builder, written)))


def _multiply(steps: Steps, label: str, result: Access, left: Access, right: Access) -> None:
    *batch, rows, columns = result.layout.shape
    is_long = rows * columns <= _FEW_RESULTS and left.layout.shape[-1] >= _LONG_DEPTH
    if not is_long or min(rows, columns) == 1 or math.prod(batch) != 1:
        steps.run(Matmul(), (), result, {"src": left, "weights": right})
        return

    def matrix(access: Access, *axes: int | None) -> Access:
        return seen_as(_as_matrices(steps, access, [[len(batch)], [len(batch) + 1]]), *axes)

    # The depth is the pixels of one image, under a window of one tap.
    sides = matrix(right, None, 1, 0), matrix(left, None, 0, 1)
    sum_over_pixels(steps, label, matrix(result, 0, 1, None), sides, [Window(1, 1, 0)])


class MatmulBackward(Backward):
    forward = Matmul()
    fields = ("src", "weights", "bias")

    def gradients(self, parameters: tuple[()], steps: Steps, wanted: Wanted) -> None:
        left, right, rank = (len(steps.shape(name)) for name in ("src", "weights", "diff_dst"))
        has_rows, has_columns = left > 1, right > 1
        batch = rank - has_rows - has_columns
        # The box is (*batch, rows, columns, depth), as in the forward pass.
        source = (left - 2 if has_rows else None, None, left - 1)
        weights = (None, right - 1, right - 2) if has_columns else (None, None, 0)
        upstream = (batch if has_rows else None, rank - 1 if has_columns else None, None)
        own = {
            "src": (*range(left - 2), *source),
            "weights": (*range(right - 2), *weights),
            "diff_dst": (*range(batch), *upstream),
        }

        def placed(name: str, access: Access) -> Access:
            return seen_as(access, *[None] * (batch + 3 - len(own[name])), *own[name])

        given = {name: placed(name, steps.tensors[name]) for name in own}
        rows, columns, depth = range(batch, batch + 3)
        roles = {
            "src": ("diff_dst", "weights", rows, depth, columns),
            "weights": ("src", "diff_dst", depth, columns, rows),
        }
        for field, (first, second, down, across, summed) in roles.items():
            if field in wanted:
                result, whole = placed(field, wanted[field]), given["diff_dst"].layout.shape
                spread = [at for at in range(batch) if result.layout.shape[at] != whole[at]]
                tensors, label = (result, given[first], given[second]), f"{self.name}, {field}"
                _contract(steps, label, tensors, [down], [across], [*spread, summed])
        if "bias" in wanted:
            sum_for_bias(steps, self.name, wanted["bias"])


class InnerProductBackward(Backward):
    forward = InnerProduct()
    fields = ("src", "weights", "bias")

    def gradients(self, parameters: tuple[()], steps: Steps, wanted: Wanted) -> None:
        # The box is (batch, out, *in).
        inner = range(1, len(steps.shape("src")))
        own = {"src": (0, None, *inner), "weights": (None, 0, *inner)}
        gradient = seen_as(steps.tensors["diff_dst"], 0, 1, *[None] * len(inner))
        for axis, (field, other) in enumerate((("src", "weights"), ("weights", "src"))):
            if field in wanted:
                result = seen_as(wanted[field], *own[field])
                tensors = result, gradient, seen_as(steps.tensors[other], *own[other])
                columns = [each + 1 for each in inner]
                _contract(steps, f"{self.name}, {field}", tensors, [axis], columns, [1 - axis])
        if "bias" in wanted:
            sum_for_bias(steps, self.name, wanted["bias"])
