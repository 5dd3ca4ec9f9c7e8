"""A product by the vendor's library, with stages of our own before and after it.

The library gets what it can do to the same meaning: plain numbers on both sides, and a bias. Any
other epilogue is one map over the sums, which stay unrounded until then. Tensor cores need aligned
lines, so a large side that lacks them is first copied.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.core.dtypes import BF16, F16, F32, F64, S8, S32, DType
from primforge.core.layout import Arrangement, Layout
from primforge.ir.capabilities import GpuCapabilities
from primforge.ir.expr import Expr, constant, greater, substitute
from primforge.ir.launch import Address, Declined, Launch, LibraryProduct, Matrices, Schedule
from primforge.ir.stage import Access, Fold, FoldMaths, Packable, Write, operand
from primforge.maths.conversions import value_type
from primforge.schedule.blocks import round_up
from primforge.schedule.gpu.frame import VECTOR_BYTES, Setting
from primforge.schedule.gpu.products import product_nanoseconds
from primforge.schedule.nest import Axis, merge
from primforge.schedule.product import Product

_ACCUMULATORS = {F64: F64, F32: F32, F16: F32, BF16: F32, S8: S32}
_FEWEST_PRODUCTS = 1 << 19
"""Below this our own kernel has finished before the library would have launched its."""
_WORTH_COPYING = 1 << 26
_LEAST_NANOSECONDS = 5000


def packed_arrangement(
    shape: tuple[int, ...], role: Packable, dtype: DType, has_library: bool
) -> Arrangement:
    """The library's fastest kernels want the depth contiguous, as `decoding_product` does.

    Our tiles want the columns, and so do scales, which are the tensors with a `run` of 1.
    """
    batch = [axis for axis in range(len(shape)) if axis != role.columns and axis not in role.depth]
    by_depth = role.run != 1 and (dtype.bits <= 8 or (has_library and dtype in _ACCUMULATORS))
    by_depth &= not role.groups  # Convolutions always run on our own tiles.
    return Arrangement(
        (*batch, role.columns, *role.depth) if by_depth else (*batch, *role.depth, role.columns)
    )


class _Placed(NamedTuple):
    matrices: Matrices
    address: Address
    transposed: bool


def _as_described(description: LibraryProduct, gpu: GpuCapabilities) -> LibraryProduct:
    return description


def _plain_name(side: Expr) -> str | None:
    side = side.arguments[0] if side.operation == "cast" else side
    return side.attribute if side.operation == "operand" else None


class _Planner:
    def __init__(
        self, product: Product, setting: Setting, schedule: Schedule, dtype: DType
    ) -> None:
        self.product, self.setting, self.schedule = product, setting, schedule
        self.before: list[Fold] = []
        self.temporaries: dict[str, int] = {}
        work = product.matrices * math.prod([axis.extent for axis in product.axes[-3:]])
        self.aligns = dtype.bits < 32 and work >= _WORTH_COPYING
        self.multiple = VECTOR_BYTES * 8 // dtype.bits if self.aligns else 1

    def seen_along(self, name: str, axes: list[Axis]) -> Access:
        number, access = self.product.names.index(name), self.product.stage.accesses[name]
        dimensions = tuple(axis.dimension(number) for axis in axes)
        return access._replace(layout=Layout(dimensions, access.layout.offset))

    def in_place(
        self, name: str, first: Axis, second: Axis, *, may_transpose: bool
    ) -> _Placed | None:
        product, access = self.product, self.product.stage.accesses[name]
        number = product.names.index(name)
        batch = merge([Axis(axis.extent, (axis.steps[number],)) for axis in product.batch])
        leap = batch[0].steps[0] if batch else 0
        if len(batch) > 1 or not isinstance(leap, int) or leap < 0:
            return None
        offset = access.dtype.bytes_for(access.layout.offset)
        start = (
            access.dtype.bytes_for(1) if access.buffer in self.setting.misaligned else VECTOR_BYTES
        )
        alignment = math.gcd(start, offset)
        for inner, outer in ((first, second), (second, first))[: 1 + may_transpose]:
            line = outer.steps[number] if outer.extent > 1 else inner.extent
            if not isinstance(line, int) or line < inner.extent:
                continue
            if inner.steps[number] != 1 and (
                inner.extent > 1 or not isinstance(inner.steps[number], int)
            ):
                continue
            counts = [
                line,
                leap,
                *(axis.extent for axis in (inner, outer) if axis is not product.rows),
            ]
            if self.aligns and (
                alignment < VECTOR_BYTES or any(each % self.multiple for each in counts)
            ):
                continue
            matrices = Matrices(access.dtype, (inner.extent, outer.extent), line, leap, alignment)
            return _Placed(matrices, Address(access.buffer, offset), inner is not first)
        return None

    def temporary(
        self, dtype: DType, inner: Axis, outer: Axis, batch: list[Axis]
    ) -> tuple[_Placed, Access]:
        """The columns and the depth are padded, since the library looks at their extents too."""
        lines, line = (
            axis.extent if axis is self.product.rows else round_up(axis.extent, self.multiple)
            for axis in (outer, inner)
        )
        layout = Layout.row_major([*(axis.extent for axis in batch), lines, line])
        name = f"library{len(self.schedule.temporaries) + len(self.temporaries)}"
        self.temporaries[name] = dtype.bytes_for(math.prod(layout.shape))
        matrices = Matrices(dtype, (line, lines), line, lines * line * bool(batch), VECTOR_BYTES)
        return _Placed(matrices, Address(name, 0), False), Access(name, dtype, layout)

    def copied(self, name: str, outer: Axis) -> _Placed:
        """A side with its depth contiguous, and zeros after it."""
        product, depth = self.product, self.product.depth
        moves = any(axis.steps[product.names.index(name)] != 0 for axis in product.batch)
        source = self.seen_along(name, [*product.batch * moves, outer, depth])
        placed, copy = self.temporary(source.dtype, depth, outer, product.batch * moves)
        shape, corner = source.layout.shape, [0] * len(source.layout.shape)
        padding = (*copy.layout.shape[:-1], copy.layout.shape[-1] - depth.extent)
        for label, box, start, value in (
            ("align a side", shape, corner, operand("side", value_type(source.dtype))),
            (
                "pad a side",
                padding,
                [*corner[1:], depth.extent],
                constant(0, value_type(source.dtype)),
            ),
        ):
            accesses = {
                "side": source,
                "copy": copy._replace(layout=copy.layout.subtensor(box, start)),
            }
            self.before.append(
                Fold(label, box, accesses, {}, FoldMaths(writes=(Write("copy", value),)))
            )
        return placed

    def side(self, name: str, outer: Axis, needs_depth_first: bool) -> _Placed | None:
        """`transposed` says whether the depth is the outer axis."""
        placed = self.in_place(name, self.product.depth, outer, may_transpose=not needs_depth_first)
        return placed or (self.copied(name, outer) if self.aligns else None)

    def bias(self, write: Write) -> Address | None:
        """Where the bias lies, if the whole epilogue is to add one that the library can."""
        product, value = self.product, write.value
        if value.operation != "add" or value.arguments[0] is not product.maths.total:
            return None
        if value.arguments[1].operation != "operand" or not value.dtype.is_float:
            return None
        name = value.arguments[1].attribute
        access, number = product.stage.accesses[name], product.names.index(name)
        offset = access.dtype.bytes_for(access.layout.offset)
        fits = (
            access.dtype is product.stage.accesses[write.name].dtype
            and all(axis.steps[number] == (axis is product.columns) for axis in product.axes[:-1])
            and offset % VECTOR_BYTES == 0
            and access.buffer not in self.setting.misaligned
            and access.buffer != product.stage.accesses[write.name].buffer
        )
        return Address(access.buffer, offset) if fits else None

    def rectified(self, name: str) -> Fold:
        """ReLU commutes with rounding, so it can follow in place. The library's may drop a NaN."""
        result = self.seen_along(name, self.product.axes[:-1])
        value = greater(0, operand("result", value_type(result.dtype)))
        maths = FoldMaths(writes=(Write("result", value),))
        return Fold("relu, in place", result.layout.shape, {"result": result}, {}, maths)

    def epilogue(self, sums: Access) -> Fold:
        product, stage = self.product, self.product.stage
        axes = product.axes[:-1]
        shape = tuple(axis.extent for axis in axes)
        accesses = {name: self.seen_along(name, axes) for name in product.names}
        accesses["sums"] = sums._replace(layout=sums.layout.subtensor(shape, [0] * len(shape)))
        known = {product.maths.total: operand("sums", sums.dtype)}
        writes = tuple(
            Write(name, substitute(value, known)) for name, value in product.maths.writes
        )
        return Fold(
            f"{stage.label}, epilogue", shape, accesses, stage.scalars, FoldMaths(writes=writes)
        )


def library_product(
    product: Product, setting: Setting, schedule: Schedule
) -> list[Fold | Launch] | Declined:
    if setting.library is None:
        return Declined("the engine has no library of products")
    if product.rows.steps[0] == 1 and product.columns.extent > 1:
        product = product.transposed()
    maths, accesses = product.maths, product.stage.accesses
    rows, columns, depth = product.axes[-3:]
    left, right = _plain_name(maths.left), _plain_name(maths.right)
    if left is None or right is None or accesses[left].dtype is not accesses[right].dtype:
        return Declined("the sides are not plain numbers of one type")
    dtype, accumulator = accesses[left].dtype, maths.total.dtype
    if _ACCUMULATORS.get(dtype) is not accumulator:
        return Declined(f"the library does not sum {dtype} in {accumulator}")
    if product.matrices * rows.extent * columns.extent * depth.extent < _FEWEST_PRODUCTS:
        return Declined("the product is small, and our own kernel starts sooner")
    planner = _Planner(product, setting, schedule, dtype)
    first, second = planner.side(right, columns, dtype is S8), planner.side(left, rows, dtype is S8)
    if first is None or second is None:
        return Declined("a side is not a batch of matrices with contiguous lines")

    (write, *others), after = maths.writes, []
    inner = write.value.arguments[-1] if write.value.operation == "where" else write.value
    if write.value is greater(0, inner):
        write, after = write._replace(value=inner), [planner.rectified(write.name)]
    bias, result = planner.bias(write), None
    stores_it = accesses[write.name].dtype in ((dtype, accumulator) if dtype.is_float else (S32,))
    if stores_it and not others and (bias or write.value is maths.total):
        result = planner.in_place(write.name, columns, rows, may_transpose=False)
    if result is None:
        result, sums = planner.temporary(accumulator, columns, rows, product.batch)
        bias, after = None, [planner.epilogue(sums)]
    description = LibraryProduct(
        first.matrices, second.matrices, result.matrices,
        (not first.transposed, second.transposed), product.matrices, accumulator, bias is not None,
    )  # fmt: skip
    workspace = setting.library(description)
    if isinstance(workspace, Declined):
        return workspace
    schedule.temporaries.update(planner.temporaries)
    addresses = {"first": first.address, "second": second.address, "result": result.address}
    addresses["workspace"] = Address(schedule.temporary(workspace), 0)
    detail = (
        f"{product.matrices} x ({rows.extent} x {depth.extent} by {depth.extent} x "
        f"{columns.extent}), {dtype} to {result.matrices.dtype}{', with the bias' * bool(bias)}"
    )
    arguments = {**addresses, "bias": bias or result.address}
    time = max(product_nanoseconds(product), _LEAST_NANOSECONDS)
    launch = Launch(
        "library_product", detail, _as_described, description, dict(arguments.items()), 1, time
    )
    return [*planner.before, launch, *after]
