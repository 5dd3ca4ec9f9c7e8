"""ONNX's element types and stored tensors, as ours."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, numpy_helper

from primforge.api.tensor import Tensor
from primforge.core.description import Desc
from primforge.core.dtypes import DTYPES, DType, parse_dtype
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.onnx.files import Files

Array: TypeAlias = npt.NDArray[Any]

_NAMES = {
    "FLOAT": "f32",
    "DOUBLE": "f64",
    "FLOAT16": "f16",
    "BFLOAT16": "bf16",
    "FLOAT8E4M3FN": "f8_e4m3",
    "FLOAT8E5M2": "f8_e5m2",
    "FLOAT4E2M1": "f4_e2m1",
    "FLOAT8E8M0": "e8m0",
    "BOOL": "boolean",
    **{f"INT{bits}": f"s{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (4, 8, 16, 32, 64)},
}
_SPELLINGS: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}
TYPES: dict[int, DType] = {
    TensorProto.DataType.Value(name): DTYPES[ours] for name, ours in _NAMES.items()
}
CODES = {dtype: code for code, dtype in TYPES.items()}
_BY_NUMPY_TYPE = {dtype.numpy: dtype for dtype in CODES}


def spelling(code: int) -> str:
    """As in `tensor(float)`."""
    return _SPELLINGS.get(code, f"number {code}")


def element_type(code: int) -> DType:
    if code in TYPES:
        return TYPES[code]
    if code not in _SPELLINGS or code == TensorProto.UNDEFINED:
        raise InvalidArgument(f"{code} is not one of ONNX's element types. Export the model again.")
    raise Unsupported(
        f"The element type {spelling(code)} is not supported. These are: "
        f"{', '.join(map(spelling, TYPES))}."
    )


def dtype_of(tensor: Any) -> DType:
    """Of an array, a `pf.Tensor` or a graph's value."""
    if isinstance(tensor, np.ndarray):
        return _BY_NUMPY_TYPE[tensor.dtype]
    return parse_dtype(tensor.desc.dtype if isinstance(tensor, Tensor) else tensor.dtype)


def stored(tensor: TensorProto, files: Files, raw: memoryview | None = None) -> Array | Tensor:
    """A tensor's values, in place wherever they are stored as bytes."""
    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    length = dtype.bytes_for(math.prod(shape))
    if tensor.data_location == TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        raw = files.external(tensor.name, entries, length)
    elif raw is None and tensor.HasField("raw_data"):
        raw = memoryview(tensor.raw_data)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if raw is None:
            array: Array = numpy_helper.to_array(tensor)
            return array
        if len(raw) != length:
            raise ValueError(f"that takes {length:,} bytes, and it has {len(raw):,}")
        if dtype.bits < 8:
            return Tensor(Desc(shape, dtype.name), np.frombuffer(raw, np.uint8))
        return np.frombuffer(raw, dtype.numpy).reshape(shape)
    except ValueError as error:
        raise InvalidArgument(
            f"The tensor {tensor.name!r} is {spelling(tensor.data_type)} of shape {shape}, but its "
            f"data does not fit ({error}). The model is damaged: export or fetch it again."
        ) from error
