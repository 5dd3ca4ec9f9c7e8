"""Other ways to state a sum over pixels, which suit `gradient_tiles` better."""

from __future__ import annotations

import math

from primforge.core.dtypes import BF16, F32, U16, U32
from primforge.core.layout import Dimension, Layout
from primforge.ir.capabilities import Capabilities, DotProduct
from primforge.ir.stage import Access, Window, WindowProduct, operand, operand_names
from primforge.schedule.blocks import ceiling
from primforge.schedule.cpu.narrowing import bfloat_instruction
from primforge.schedule.nest import merge, whole_axis
from primforge.schedule.product import Product
from primforge.schedule.windows import Sizes, stored

_LEAST_DEPTH, _LEAST_WIDTH = 256, 32


def as_sum_over_pixels(product: Product) -> WindowProduct | None:
    """`a.T @ b` is the weights' gradient of one tap, whose kernel transposes neither side."""
    stage, maths, (rows, columns, depth) = product.stage, product.maths, product.axes[-3:]
    is_plain = maths.left.operation == maths.right.operation == "operand" and not maths.may_round
    if not is_plain or product.batch or not maths.total.dtype.is_float:
        return None
    width, length = sorted((rows.extent, columns.extent))
    # Its sums pass through a plane on their way out, which only a long depth pays for.
    if depth.extent < max(_LEAST_DEPTH, 4 * length) or width < _LEAST_WIDTH:
        return None
    left, right = map(product.main_operand, maths[:2])
    is_blocked = any(isinstance(step, Dimension) for axis in product.axes for step in axis.steps)
    if is_blocked or (rows.steps[left], columns.steps[right]) != (1, 1):
        return None
    # The right side is the source. Each tensor moves along only its own two of these axes.
    box = (None, depth, columns, depth, rows, None, columns)
    shape, accesses = tuple(each.extent if each else 1 for each in box), {}
    for number, (name, offset) in enumerate(zip(product.names, product.offsets, strict=True)):
        own = (1, 2) if number == right else (3, 4) if number == left else (4, 6)
        steps = [each.steps[number] if each and at in own else 0 for at, each in enumerate(box)]
        layout = Layout.strided(shape, [step for step in steps if isinstance(step, int)], offset)
        accesses[name] = stage.accesses[name]._replace(layout=layout)
    maths = maths._replace(left=maths.right, right=maths.left, sides=None)
    described = stage.label, shape, accesses, stage.scalars, maths
    return WindowProduct(*described, (Window(1, 1, 0),), 1, sums_pixels=True)


def _along(access: Access, axis: int, dimension: Dimension, moved: int = 0) -> Access:
    dimensions = list(access.layout.dimensions)
    dimensions[axis] = dimension
    layout = access.layout._replace(
        dimensions=tuple(dimensions), offset=access.layout.offset + moved
    )
    return access._replace(layout=layout)


def without_idle_strides(stage: WindowProduct) -> WindowProduct:
    """A lone tap that skips pixels reads a strided view, so that staging skips them too."""
    accesses, shape, windows = dict(stage.accesses), list(stage.shape), list(stage.windows)
    names = operand_names(stage.maths.left)
    for number, (axis, taps) in enumerate(zip(stage.axes.source, stage.axes.taps, strict=True)):
        stride, _, padding, _ = windows[number]
        own = {name: accesses[name].layout.dimensions[axis] for name in names}
        if shape[taps] == 1 and not padding and not any(each.blocks for each in own.values()):
            shape[axis] = ceiling(shape[axis], stride)
            windows[number] = windows[number]._replace(stride=1)
            for name, each in own.items():
                view = Dimension(shape[axis], each.stride * stride)
                accesses[name] = _along(accesses[name], axis, view)
    return stage._replace(shape=tuple(shape), accesses=accesses, windows=tuple(windows))


def _is_pointwise(stage: WindowProduct) -> bool:
    sizes = Sizes.of(stage)
    is_even = not any(each.padding or each.stride > 1 for each in stage.windows)
    return is_even and math.prod(sizes.taps) == 1 and sizes.source == sizes.result


def with_long_lines(stage: WindowProduct) -> WindowProduct:
    """Where lone taps meet every pixel, an image is one line, which is staged with fewer tails."""
    if not _is_pointwise(stage):
        return stage
    axes, accesses, shape = stage.axes, dict(stage.accesses), list(stage.shape)
    for side, own in ((stage.maths.left, axes.source), (stage.maths.right, axes.result)):
        names = operand_names(side)
        lines = merge(
            [
                whole_axis(shape[axis], [accesses[name].layout.dimensions[axis] for name in names])
                for axis in own
            ]
        )
        if len(lines) != 1 or any(isinstance(step, Dimension) for step in lines[0].steps):
            return stage
        shape[own.start : own.stop] = [*[1] * (len(own) - 1), lines[0].extent]
        for number, name in enumerate(names):
            accesses[name] = _along(accesses[name], own[-1], lines[0].dimension(number))
    return stage._replace(shape=tuple(shape), accesses=accesses)


def in_pairs(stage: WindowProduct, cpu: Capabilities) -> tuple[WindowProduct, DotProduct | None]:
    """Two images have the same taps at each pixel, so they can share the words of a `dot`.

    So can two neighbours, where there is but one tap.
    """
    dot, accesses, shape = bfloat_instruction(cpu), dict(stage.accesses), list(stage.shape)
    by_pixels, words = shape[0] % 2 and _is_pointwise(stage), []
    paired = (stage.axes.source[-1], stage.axes.result[-1]) if by_pixels else (0, 0)
    if dot is None or stage.maths.total.dtype is not F32 or shape[paired[0]] % 2:
        return stage, None
    for side, axis in zip(stage.maths[:2], paired, strict=True):
        access, name = stored(stage, side), operand_names(side)[0]
        single, shape[axis] = access.layout.dimensions[axis], stage.shape[axis] // 2
        if side.operation != "operand" or access.dtype is not BF16 or single.blocks:
            return stage, None
        pairs, names = Dimension(shape[axis], 2 * single.stride), (name, f"{name}, odd")
        for number, each in enumerate(names):
            accesses[each] = _along(access._replace(dtype=U16), axis, pairs, number * single.stride)
        low, high = (operand(each, U16).cast(U32) for each in names)
        words.append((low | high << 16).bitcast(F32))
    maths = stage.maths._replace(left=words[0], right=words[1], sides=None)
    return stage._replace(shape=tuple(shape), accesses=accesses, maths=maths), dot


def groups_to_merge(sizes: Sizes, lanes: int) -> int:
    """Small groups share a vector. The products between them are computed, and thrown away."""
    if sizes.columns == sizes.depth == 1:
        return 1
    most = max(1, lanes // sizes.columns)
    return max(count for count in range(1, most + 1) if sizes.groups % count == 0)
