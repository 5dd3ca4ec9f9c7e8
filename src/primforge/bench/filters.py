"""A convolution's weights as oneDNN describes them, and the same in primforge's axes.

oneDNN's are (O, I, ...) or (G, O / G, I / G, ...), for a deconvolution too. Ours have no axis for
the groups, which join the outputs of a convolution and the inputs of a deconvolution.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from primforge.bench.syntax.values import Shape
from primforge.core.errors import InvalidArgument, Unsupported
from primforge.core.layout import Arrangement
from primforge.core.tags import format_tag, parse_tag


class Filters(NamedTuple):
    shape: Shape
    """oneDNN's."""
    is_grouped: bool
    is_transposed: bool

    @property
    def _joined(self) -> int:
        """Which of oneDNN's axes the groups join."""
        return self.is_grouped + self.is_transposed

    @property
    def _axes(self) -> list[int]:
        """For each of our axes, the one of oneDNN's whose place in memory it takes."""
        joined = self._joined
        others = [axis for axis in range(self.is_grouped, len(self.shape)) if axis != joined]
        is_all_groups = self.is_grouped and self.shape[0] > 1 and self.shape[joined] == 1
        return [0 if is_all_groups else joined, *others]

    @property
    def _has_both(self) -> bool:
        """Whether two axes of oneDNN's, each of several elements, become one."""
        return self.is_grouped and min(self.shape[0], self.shape[self._joined]) > 1

    def our_shape(self, shape: Shape) -> Shape:
        """Of the weights, or of scales that are spread over them."""
        first = shape[self._joined]
        if self.is_grouped:
            first = shape[0] if first == 1 else self.shape[0] * first
        return (first, *(shape[axis] for axis in self._axes[1:]))

    def our_tag(self, tag: str) -> str:
        if tag in ("any", "undef"):
            return tag
        given, axes = parse_tag(tag, len(self.shape), "--wtag"), self._axes
        order = [axes.index(axis) for axis in given.order if axis in axes]
        blocks = [(axes.index(axis), extent) for axis, extent in given.blocks if axis in axes]
        return format_tag(Arrangement(tuple(order), tuple(blocks)))

    def keeps(self, tag: str) -> bool:
        """Whether the groups lie under `our_tag` where they do under `tag`."""
        if tag in ("any", "undef") or not self._has_both:
            return True
        dimensions = parse_tag(tag, len(self.shape), "--wtag").layout(self.shape).dimensions
        groups, joined = dimensions[0], dimensions[self._joined]
        blocks = math.ceil(joined.size / joined.block_size)
        return not (groups.blocks or joined.padding) and groups.stride == blocks * joined.stride

    def our_strides(self, strides: Shape | None) -> Shape | None:
        if strides is None:
            return None
        if len(strides) != len(self.shape):
            raise InvalidArgument(
                f"the weights have {len(strides)} strides, and their shape is {self.shape}. "
                "Give one for each axis."
            )
        if self._has_both and strides[0] != self.shape[self._joined] * strides[self._joined]:
            raise Unsupported(
                "weights whose groups and channels share no stride are not implemented"
            )
        return tuple(strides[axis] for axis in self._axes)
