"""A model's inputs and outputs as it declares them, and the check of a feed against that."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import onnx

from primforge.api.tensor import asarray
from primforge.core.errors import Error, InvalidArgument, Unsupported
from primforge.core.foreign import reason
from primforge.onnx.tensors import TYPES, Array, spelling

_WRAPPERS = {"sequence_type": "seq", "optional_type": "optional"}


def _unwrapped(declared: onnx.TypeProto) -> tuple[list[str], onnx.TypeProto]:
    wrappers = []
    while (kind := declared.WhichOneof("value")) in _WRAPPERS:
        wrappers.append(_WRAPPERS[kind])
        declared = getattr(declared, kind).elem_type
    return wrappers, declared


def element_codes(declared: onnx.TypeProto) -> list[int]:
    """The element type, if one is declared."""
    code = _unwrapped(declared)[1].tensor_type.elem_type
    return [code] if code else []


class Argument:
    """An input or an output, with the fields of ONNX Runtime's `NodeArg`."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """A size that the feeds decide is its name, or None."""

    def __init__(self, declared: onnx.ValueInfoProto) -> None:
        self._wrappers, inner = _unwrapped(declared.type)
        if inner.WhichOneof("value") not in ("tensor_type", None):
            raise Unsupported(
                f"{declared.name!r} is a {inner.WhichOneof('value').removesuffix('_type')}: only "
                "tensors, sequences and optionals are supported."
            )
        tensor = inner.tensor_type
        self.name, self.type = declared.name, f"tensor({spelling(tensor.elem_type)})"
        for wrapper in reversed(self._wrappers):
            self.type = f"{wrapper}({self.type})"
        self.shape = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param or None
            for size in tensor.shape.dim
        ]
        self._sizes = [size if isinstance(size, int) else None for size in self.shape]
        self._has_rank = tensor.HasField("shape")
        self._dtype = TYPES.get(tensor.elem_type)

    def __repr__(self) -> str:
        return f"Argument(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise Unsupported("An Argument cannot be pickled or copied. Keep its name, type and shape.")

    @property
    def _is_optional(self) -> bool:
        return "optional" in self._wrappers

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The NumPy type of its elements, if it declares one."""
        return None if self._dtype is None else self._dtype.numpy

    def _example(self) -> Array | None:
        """An array without memory, if every feed must have its shape and type."""
        sizes = [size for size in self._sizes if size is not None]
        if self._wrappers or self.dtype is None or not self._has_rank or sizes != self._sizes:
            return None
        try:
            return np.broadcast_to(np.zeros((), self.dtype), sizes)
        except ValueError:  # No array can be that large, so no feed will fit.
            return None

    def _checked(self, feed: object) -> Array | list[Array] | None:
        if feed is None and self._is_optional:
            return None
        if "seq" not in self._wrappers:
            return self._array(feed)
        if not isinstance(feed, list | tuple):
            raise InvalidArgument(f"The input {self.name!r} is a {self.type}: pass a list.")
        return [self._array(each) for each in feed]

    def _array(self, feed: Any) -> Array:
        if self.dtype is None:
            raise InvalidArgument(
                f"The input {self.name!r} has no element type in the model, and every input "
                "needs one. Export the model again."
            )
        array = feed if type(feed) is np.ndarray else self._converted(feed)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if array.dtype != self.dtype:
            raise InvalidArgument(
                f"The input {self.name!r} is {array.dtype}, and the model takes {self.type}: the "
                f"types must be equal. Convert it with .astype('{self.dtype}')."
            )
        if self._has_rank and (
            array.ndim != len(self._sizes)
            or any(
                size is not None and size != given
                for size, given in zip(self._sizes, array.shape, strict=True)
            )
        ):
            raise InvalidArgument(
                f"The input {self.name!r} has shape {array.shape}, and the model takes "
                f"{self.shape}: the rank and the fixed sizes must be equal. Reshape the input."
            )
        return array

    def _converted(self, feed: Any) -> Array:
        try:
            if not isinstance(feed, list | tuple | int | float) or isinstance(feed, np.generic):
                return asarray(feed).numpy()
            array = np.asarray(feed)
            # Python's numbers have no width, but a fraction is still not an integer.
            fits = self._dtype and array.dtype.kind in ("biuf" if self._dtype.is_float else "biu")
            return np.asarray(feed, self.dtype) if fits or not array.size else array
        except (Error, ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(
                f"The input {self.name!r} cannot be read as {self.type} ({reason(error)}). "
                "Pass a NumPy array."
            ) from error
