"""The `Tensor` of groups, and the checks of where they end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from primforge.api.encoded_tensor import EncodedTensor
from primforge.api.engines import CPU, Engine, engine_of
from primforge.api.interchange import is_literal, is_sparse, needs_copy
from primforge.api.memory import Array, Memory
from primforge.api.placement import home_of, is_a
from primforge.api.tensor import Tensor, asarray
from primforge.core.dtypes import S32, S64
from primforge.core.encoded_descriptions import GroupedDesc
from primforge.core.errors import InvalidArgument
from primforge.core.foreign import offers, plain_list, shown
from primforge.core.layout import Layout


class Ends:
    """Where each group ends. Its owner may change them at any time, so each use checks them."""

    __slots__ = ("_accepted", "_view", "tensor", "total", "words")

    def __init__(self, tensor: Tensor, total: int) -> None:
        self.tensor, self.total, self._accepted = tensor, total, b""
        self._view = tensor.numpy() if tensor.engine == CPU else None
        self.words: object = self._view
        """What a kernel takes: s32, or the low halves of s64, so that one kernel serves both."""
        if self._view is None:
            self.words = tensor if tensor.desc.dtype == "s32" else _low_halves(tensor)
        elif self._view.itemsize > 4:
            self.words = self._view[:, None].view(np.int32)[:, 0]

    def checked(self, argument: str) -> Array:
        """Those on a device are copied here, after the work that writes them."""
        ends = self.tensor.numpy() if self._view is None else self._view
        if (contents := ends.tobytes()) != self._accepted:
            _check(np.frombuffer(contents, ends.dtype).tolist(), self.total, argument)
            self._accepted = contents
        return ends


def _low_halves(tensor: Any) -> Tensor:
    from primforge.api.device_tensor import on_device  # Most processes never need it.

    placed, layout = tensor._placed, _layout(tensor)
    halves = Layout.strided(layout.shape, [2 * layout.dimensions[0].stride], 2 * layout.offset)
    return on_device(placed._replace(dtype=S32, layout=halves))


def _check(ends: list[int], total: int, argument: str) -> None:
    largest = min(total, S32.highest)
    if ends[0] >= 0 and ends[-1] <= largest and ends == sorted(ends):
        return
    pairs = enumerate(zip([0, *ends], ends, strict=False))
    group, before, end = next((n, *pair) for n, pair in pairs if not pair[0] <= pair[1] <= largest)
    problem = f"fall from {before:,} to {end:,}" if 0 <= end < before else f"have {end:,}"
    raise InvalidArgument(
        f"{argument} has ends that {problem} at group {group:,}: they must never fall, and must "
        f"lie from 0 to {'the size of the grouped axis, ' * (largest == total)}{largest:,}. "
        "Pass the running totals of the groups' sizes, as np.cumsum(sizes) gives them."
    )


def check_all(ends: Mapping[str, Ends]) -> None:
    """Those of the tensors of one call, which must agree."""
    (leader, first), *others = ends.items()
    wanted = first.checked(leader)
    for name, each in others:
        if each is not first and not np.array_equal(each.checked(name), wanted):
            raise InvalidArgument(
                f"{name} has other ends than {leader}: their groups must be the same. "
                "Lay both over one array of ends."
            )


def _ends_of(given: Any, groups: int, engine: str | Engine | None) -> Tensor:
    rule = f"they must be one row of {groups:,} integers, of s32 or s64: one for each group."
    try:
        tensor = asarray(given, engine)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"buffer has {shown(given)} for its ends: {rule} Pass an array."
        ) from error
    desc = tensor.desc
    if (
        hasattr(desc, "encoding")
        or desc.shape != (groups,)
        or desc.dtype not in (S32.name, S64.name)
    ):
        raise InvalidArgument(
            f"buffer has ends of type {desc.dtype} and shape {desc.shape}: {rule} "
            "Pass np.cumsum(sizes, dtype=np.int32), with no 0 in front."
        )
    if _layout(tensor).is_blocked:
        raise InvalidArgument(f"buffer has ends in blocks: {rule} Reorder them to row-major.")
    return tensor


def _layout(tensor: Any) -> Layout:
    return (tensor._memory if tensor.engine == CPU else tensor._placed).layout  # type: ignore[no-any-return]


class GroupedTensor(EncodedTensor):
    """What `Tensor` makes of a grouped description. Outside matmul it stands for its values."""

    __slots__ = ("_ends", "_given")

    _desc: GroupedDesc
    _given: object
    """The values as they came, if they came as a matrix: a result is of that library."""

    def __init__(
        self, desc: GroupedDesc, buffer: object = None, *, engine: str | Engine | None = None
    ) -> None:
        if buffer is None:
            buffer = [Tensor(each, engine=engine) for each in desc.buffers]
        parts = plain_list(buffer)
        if not parts or len(parts) != 2 or parts[0] is None:
            raise InvalidArgument(
                f"buffer is {shown(buffer)}: for {desc!r} it must be two arrays, (values, ends). "
                "Pass both, or leave it out."
            )
        values, self._given = _values_of(parts[0], desc, engine)
        ends = _ends_of(parts[1], desc.groups, engine)
        if values.desc.shape != desc.shape:
            desc = GroupedDesc(values.desc.shape, desc.dtype, desc.groups, desc.axis)
        self._desc, self._buffers = desc, (values, ends)
        self._ends = Ends(ends, values.desc.shape[desc.axis] or 0)

    @property
    def desc(self) -> GroupedDesc:
        return self._desc

    @property
    def _memory(self) -> Memory:  # type: ignore[override]
        return self._buffers[0]._memory

    @property
    def _placed(self) -> Any:
        return self._buffers[0]._placed  # type: ignore[attr-defined]

    def numpy(self) -> Array:
        """The values of all the groups, end to end."""
        return self._buffers[0].numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._buffers[0].__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> object:
        return self._buffers[0].__dlpack__(**options)


def _in_its_library(tensor: Tensor, given: object) -> object:
    """Where that shows the tensor's own memory, and not what it was copied from."""
    if tensor.engine != engine_of(home_of(given)):
        return tensor
    if isinstance(given, np.ndarray):
        return tensor.numpy() if tensor._memory.dtype.bits >= 8 else tensor
    return tensor if needs_copy(given) else given


def _values_of(given: Any, desc: GroupedDesc, engine: str | Engine | None) -> tuple[Tensor, object]:
    """A matrix is taken with its strides, and a row of values or of bytes is laid out by `desc`."""
    if isinstance(given, EncodedTensor) or is_sparse(given):
        raise InvalidArgument("buffer has values that are not dense. Pass an ordinary array.")
    is_array = offers(given, "__dlpack__") or is_a(given, "pyopencl.array", "Array")
    if is_array or is_literal(given):
        tensor = asarray(given, engine)
        shape, dtype = tensor.desc.shape, tensor.desc.dtype
        fits = len(shape) == 2 and all(desc.shape[axis] in (None, shape[axis]) for axis in (0, 1))
        if fits and dtype == desc.dtype:
            return tensor, _in_its_library(tensor, given) if is_array else tensor
        is_flat = dtype == desc.dtype and len(shape) == 1
        # With the matrix's own shape they are not its bytes, but its values in the wrong type.
        are_bytes = dtype == "u8" != desc.dtype and not fits
        if not is_flat and not are_bytes:
            raise InvalidArgument(
                f"buffer has values of type {dtype} and shape {shape}: for {desc!r} they must be "
                "such a matrix, one row of its elements, or its bytes. Correct them, or desc."
            )
        given = tensor
    tensor = Tensor(desc.buffers[0], given, engine=engine)
    return tensor, tensor
