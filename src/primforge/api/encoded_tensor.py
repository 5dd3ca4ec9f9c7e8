"""What grouped and packed tensors share: their buffers are dense tensors, on any engine."""

from __future__ import annotations

from collections.abc import Sequence

from primforge.api.engines import Engine
from primforge.api.tensor import Tensor, asarray
from primforge.core.encoded_descriptions import EncodedDesc
from primforge.core.errors import InvalidArgument


class EncodedTensor(Tensor):
    __slots__ = ("_buffers",)

    _buffers: tuple[Tensor, ...]
    _desc: EncodedDesc

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        """As `desc.buffers` describes them."""
        return self._buffers

    @property
    def engine(self) -> Engine:
        """The device that holds the values."""
        return self._buffers[0].engine

    @property
    def data_ptr(self) -> int:
        """That of the first buffer."""
        return self._buffers[0].data_ptr

    def subtensor(self, shape: Sequence[int], offsets: Sequence[int]) -> Tensor:
        raise InvalidArgument(
            f"subtensor: a part of {self.desc!r} would need other buffers. Cut its numpy()."
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._buffers[0].__dlpack_device__()

    def __reduce__(self) -> tuple[object, ...]:
        return Tensor, (self.desc, self._buffers)

    def _moved(self, engine: str | Engine | None) -> Tensor:
        if engine is None or all(each.engine == Engine(engine) for each in self._buffers):
            return self
        return Tensor(self.desc, tuple(asarray(each, engine) for each in self._buffers))
