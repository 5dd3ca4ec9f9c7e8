"""The value of `dst_scale=` that asks for scales to be computed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

from primforge.core.errors import Error, InvalidArgument


@dataclass(frozen=True)
class Dynamic:
    """Give each block of shape `group` the scale with which it fills the result's type."""

    group: int | Sequence[int] | None = None
    _: KW_ONLY
    symmetric: bool = True
    scale_dtype: object = "f32"


@contextmanager
def as_a_reorder(dtype: object, scale: Dynamic, options: Mapping[str, Any]) -> Iterator[Any]:
    """The keywords with which `reorder` quantizes. Its errors get the name that the user knows."""
    if options.get("dst_scale") is not None:
        raise InvalidArgument(
            "quantize: dst_scale is given, and quantize computes it. To apply a scale of your "
            "own, use reorder."
        )
    try:
        yield {**options, "dtype": dtype, "dst_scale": scale}
    except Error as error:
        error.args = (f"quantize: {str(error).removeprefix('reorder: ')}",)
        raise
