"""The table of element types. Conversions are derived from a row, so a new type is one line."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from primforge.core import system
from primforge.core.errors import InvalidArgument, unknown_name
from primforge.core.foreign import is_text, plain_text, shown


@functools.cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    with system.no_fork:
        import ml_dtypes  # Some releases take six times as long to import as NumPy.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One element type. Rows are compared by identity."""

    name: str
    kind: Literal["float", "signed", "unsigned", "boolean", "pointer"]
    bits: int
    numpy_name: str
    """What NumPy or ml_dtypes calls it."""
    exponent_bits: int = 0
    specials: Literal["ieee", "nan", "none"] = "none"
    """`ieee`: infinities and NaNs at the top exponent. `nan`: only all ones is NaN."""
    has_sign: bool = True
    unpacked: bool = False
    """A sub-byte type that lies one to a byte, as in an ml_dtypes array."""
    storage_bits: int = field(init=False)
    is_float: bool = field(init=False)
    is_integer: bool = field(init=False)

    def __repr__(self) -> str:
        return self.name + "_unpacked" * self.unpacked

    def __post_init__(self) -> None:
        object.__setattr__(self, "storage_bits", 8 if self.unpacked else self.bits)
        object.__setattr__(self, "is_float", self.kind == "float")
        object.__setattr__(self, "is_integer", self.kind in ("signed", "unsigned"))

    @property
    def scalar(self) -> Any:
        """The NumPy or ml_dtypes class of one element."""
        return self.numpy.type

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self.numpy_name)

    @property
    def mantissa_bits(self) -> int:
        return self.bits - self.exponent_bits - self.has_sign

    @property
    def lowest(self) -> int:
        """The smallest value of an integer or boolean type."""
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> int:
        """The largest value of an integer or boolean type."""
        return 1 if self.kind == "boolean" else (1 << self.bits - (self.kind == "signed")) - 1

    def bytes_for(self, count: int) -> int:
        return (count * self.storage_bits + 7) // 8


F64 = DType("f64", "float", 64, "float64", 11, "ieee")
F32 = DType("f32", "float", 32, "float32", 8, "ieee")
F16 = DType("f16", "float", 16, "float16", 5, "ieee")
BF16 = DType("bf16", "float", 16, "bfloat16", 8, "ieee")
F8_E4M3 = DType("f8_e4m3", "float", 8, "float8_e4m3fn", 4, "nan")
F8_E5M2 = DType("f8_e5m2", "float", 8, "float8_e5m2", 5, "ieee")
F4_E2M1 = DType("f4_e2m1", "float", 4, "float4_e2m1fn", 2)
E8M0 = DType("e8m0", "float", 8, "float8_e8m0fnu", 8, "nan", has_sign=False)
S64 = DType("s64", "signed", 64, "int64")
S32 = DType("s32", "signed", 32, "int32")
S16 = DType("s16", "signed", 16, "int16")
S8 = DType("s8", "signed", 8, "int8")
S4 = DType("s4", "signed", 4, "int4")
U64 = DType("u64", "unsigned", 64, "uint64")
U32 = DType("u32", "unsigned", 32, "uint32")
U16 = DType("u16", "unsigned", 16, "uint16")
U8 = DType("u8", "unsigned", 8, "uint8")
U4 = DType("u4", "unsigned", 4, "uint4")
BOOLEAN = DType("boolean", "boolean", 8, "bool")

DTYPES = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}

# Only kernels hold addresses, so this row is not in the table of element types.
POINTER = DType("pointer", "pointer", 64, "uint64")

# A tensor that takes no memory: each element is its own offset, as an s64.
INDEX = DType("index", "signed", 64, "int64")

# Kernels read ml_dtypes' one-to-a-byte arrays where they lie, through these twins.
_UNPACKED = {row: replace(row, unpacked=True) for row in DTYPES.values() if row.bits < 8}
_BY_NUMPY_NAME = {row.numpy_name: row for row in DTYPES.values()}


def signed(bits: int) -> DType:
    return DTYPES[f"s{bits}"]


def unsigned(bits: int) -> DType:
    return DTYPES[f"u{bits}"]


def packed(dtype: DType) -> DType:
    """The type as users name it: sub-byte elements share their bytes."""
    return DTYPES[dtype.name]


def unpacked(dtype: DType) -> DType:
    """The type as a NumPy array stores it: at least a byte an element."""
    return _UNPACKED.get(dtype, dtype)


def parse_dtype(given: object, argument: str = "dtype") -> DType:
    """The row for one of our names, or for a NumPy, ml_dtypes, JAX or PyTorch type."""
    if type(given) is DType:
        return given
    if type(given) is str:
        # np.dtype is not asked: it reads "u8" as eight bytes and "f16" as sixteen.
        found = DTYPES.get(given) or _BY_NUMPY_NAME.get(given)
    elif is_text(given):
        return parse_dtype(plain_text(given), argument)
    elif type(given).__module__ == "torch":
        found = _BY_NUMPY_NAME.get(str(given).removeprefix("torch."))
    else:
        try:
            found = None if given is None else _BY_NUMPY_NAME.get(np.dtype(given).name)  # type: ignore[call-overload]
        except Exception:
            found = None
    if found is not None:
        return found
    if type(given) is str:
        raise unknown_name(argument, given, DTYPES)
    raise InvalidArgument(
        f"{argument} is {shown(given)}: the element types are {', '.join(DTYPES)}. "
        "Convert the data to one of them."
    )
