"""A call's tensors and attributes in the words of oneDNN's logs.

oneDNN has no broadcasting across ranks, no vectors in a product and no scalars, so tensors first
gain axes of size 1. What it has no word for gets one of ours, which its tools pass over, and never
one of its own with another meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from primforge.api.request import Request
from primforge.api.resolve import Placed
from primforge.core.layout import Layout
from primforge.core.tags import format_tag, nearest_arrangement
from primforge.maths.activations import ACTIVATIONS
from primforge.maths.post_ops import PostOp
from primforge.ops.grouped_matmul import GroupedMatmul
from primforge.ops.packed_matmul import PackedMatmul
from primforge.ops.sparse_matmul import SparseOperation

_SCALED_AFTER = ("softmax", "layer_norm", "group_norm")
"""oneDNN applies the source's scale to the result of these, and we to the source."""
GRADIENT = ".gradient"
"""What follows an input's name in that of its gradient."""


class Fields(NamedTuple):
    descriptors: list[str]
    sizes: str
    auxiliary: str = ""


def joined(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))


def number(value: float) -> str:
    return f"{value:.9g}".replace("e+", "e")  # A plus would end a post-op.


def activation(algorithm: str, alpha: float | None, beta: float | None) -> tuple[str, str, str]:
    """With the defaults spelt out: where oneDNN is told nothing, it takes 0."""
    entry = ACTIVATIONS[algorithm]
    alpha, beta = entry.alpha if alpha is None else alpha, entry.beta if beta is None else beta
    return f"eltwise_{algorithm}", number(alpha or 0), number(beta or 0)


def _owner(name: str) -> str:
    """The tensor that this one is spread over, or itself."""
    if name in ("bias", "dst.mask", "dst.scale", "dst.zero_point") or name.startswith("post"):
        return "dst"
    return name.removesuffix("_scale").removesuffix("_zero_point").removesuffix(GRADIENT)


def with_rank(layout: Layout, rank: int) -> Layout:
    own = len(layout.dimensions)
    return layout.permute([*[None] * (rank - own), *range(own)])


def _strides(layout: Layout) -> str:
    """Empty if the tag says it all."""
    dense = nearest_arrangement(layout).layout(layout.shape)
    pairs = list(zip(layout.dimensions, dense.dimensions, strict=True))
    if layout.is_empty or all(own.size == 1 or own.stride == other.stride for own, other in pairs):
        return ""
    # An axis of one element may have any stride. It gets the one that fits its place in the tag.
    strides, reach = [0] * len(pairs), 1
    for axis in reversed(layout.memory_order()):
        size, stride, *_ = layout.dimensions[axis]
        strides[axis] = reach if size == 1 else stride
        reach = max(reach, size * abs(strides[axis]))
    return joined(strides)


class Tensors:
    """The inputs and results of one call, by their buffers' names."""

    def __init__(
        self,
        request: Request,
        placed: Mapping[str, Placed],
        chosen: Collection[str],
        rounded: Sequence[str] = ("dst",),
    ) -> None:
        """`chosen` are those whose layout the caller left to us. `rounded` names the results."""
        self.request, self._chosen, self._rounded = request, chosen, rounded
        self.types = {name: each.dtype.name for name, each in placed.items()}
        self.layouts = {name: each.layout for name, each in placed.items()}
        self.given_shapes = {name: each.shape for name, each in self.layouts.items()}
        self.sparse = None
        if isinstance(request.operation, SparseOperation):
            self.sparse = request.parameters[0]
            self.layouts[self.sparse] = Layout.row_major(self.shape("extent")[:2])
        self.encodings = {} if self.sparse is None else {self.sparse: "csr"}
        """Whatever a sparse side's was, the kernel reads it by rows."""
        self.groups = self.shape("ends")[0] if isinstance(request.operation, GroupedMatmul) else 0
        if self.groups:
            (axis,) = request.parameters
            other = "weights" if axis else "dst"
            self.encodings = {
                "src": f"grouped:{axis}:{self.groups}",
                other: f"grouped:0:{self.groups}",
            }
        elif isinstance(request.operation, PackedMatmul):
            self.encodings = {"weights": "packed"}
            self.layouts["weights"] = Layout.row_major(request.parameters[0])
        self._families: dict[str, list[str]] = {}
        for name in self.layouts:
            owner = _owner(name)
            self._families.setdefault(owner, []).append(name)
            self.layouts[name] = with_rank(self.layouts[name], max(1, self.rank(owner)))

    def __contains__(self, name: str) -> bool:
        return name in self.layouts

    def shape(self, name: str) -> tuple[int, ...]:
        return self.layouts[name].shape

    def rank(self, name: str) -> int:
        return len(self.layouts[name].dimensions)

    def permute(self, name: str, axes: Sequence[int | None]) -> None:
        """As `Layout.permute`, of a tensor and of all that are spread over it."""
        self.rearrange(name, lambda layout: layout.permute(axes))

    def rearrange(self, name: str, change: Callable[[Layout], Layout]) -> None:
        for each in self._families[name]:
            self.layouts[each] = change(self.layouts[each])

    def widen(self, rank: int, *names: str) -> None:
        for name in names:
            for each in self._families[name]:
                self.layouts[each] = with_rank(self.layouts[each], rank)

    def sizes(self, *names: str) -> str:
        return ":".join([joined(self.shape(name)) for name in names])

    def named_sizes(self) -> str:
        """The source's, which have names if there are two to five."""
        if not 2 <= self.rank("src") <= 5:
            return self.sizes("src")
        batch, channels, *spatial = self.shape("src")
        named = zip("dhw"[3 - len(spatial) :], spatial, strict=True)
        return f"mb{batch}ic{channels}" + "".join([f"i{axis}{size}" for axis, size in named])

    def mask(self, name: str) -> int:
        return sum(1 << axis for axis, size in enumerate(self.shape(name)) if size != 1)

    def _tag(self, name: str) -> str:
        return format_tag(nearest_arrangement(self.layouts[name]))

    def descriptor(self, name: str, label: str = "") -> str:
        head = f"{label or name}:"
        if name not in self:
            return f"{head}undef::undef:::"
        if name in self.encodings:
            return f"{head}{self.types[name]}::sparse:{self.encodings[name]}::f0"
        layout = self.layouts[name]
        is_padded = any(each.padding for each in layout.dimensions)
        properties = "a" * (name in self._chosen) + "p" * is_padded
        return (
            f"{head}{self.types[name]}:{properties}:blocked:{self._tag(name)}:{_strides(layout)}:f0"
        )

    def in_and_out(self) -> list[str]:
        return [self.descriptor("src"), self.descriptor("dst")]

    def data(self) -> list[str]:
        """For the primitives whose result, in oneDNN, is always like their source."""
        source = self.descriptor("src", "data")
        is_alike = self.descriptor("dst", "data") == source
        return [source] if is_alike else [source, self.descriptor("dst")]

    def masked_descriptor(self, name: str, label: str = "") -> str:
        return f"{self.descriptor(name, label)}_mask{self.mask(name)}"

    def _quantization(self, name: str, label: str) -> str:
        # A grouped tensor's may have one more axis, that of the groups.
        owner = (self.groups, *self.shape(_owner(name)))[-self.rank(name) :]
        pairs = zip(owner, self.shape(name), strict=True)
        groups = [whole // own if own > 1 else 1 for whole, own in pairs]
        entry = f"{label}:{self.mask(name)}:{self.types[name]}"
        if all(group == 1 for group in groups):
            return entry
        # oneDNN's groups are of the last two axes.
        fits = all(group == 1 for group in groups[:-2])
        return f"{entry}:{joined([1, *groups][-2:] if fits else groups)}"

    def _computed_scale(self) -> str:
        """oneDNN's vary along every axis, so a whole axis is one group."""
        pairs = zip(self.shape("dst"), self.shape("dst.scale"), strict=True)
        groups = [max(1, whole // max(1, own)) for whole, own in pairs]
        groups = [1, *groups][-2:] if all(group == 1 for group in groups[:-2]) else groups
        dtype, mask = self.types["dst.scale"], (1 << self.rank("dst")) - 1
        return f"dst:{mask}:{dtype}:{joined(groups)}:dynamic_{'mx' if dtype == 'e8m0' else 'fp'}"

    def _post_op(self, name: str, step: PostOp) -> str:
        if step.kind == "eltwise":
            return ":".join(activation(*step.parameters)).removesuffix(":0").removesuffix(":0")
        if step.kind == "sum":
            return "sum" if step.parameters[0] is None else f"sum:1:0:{step.parameters[0]}"
        if step.kind == "prelu":
            return f"prelu:{self.mask(name)}"
        if step.kind == "custom":
            return "custom"
        parts = [f"binary_{step.parameters[0]}", self.types[name], str(self.mask(name))]
        strides = _strides(self.layouts[name])
        if strides or self.mask(name).bit_count() > 1:
            parts += [self._tag(name), strides]
        return ":".join(filter(None, parts))

    def _quantizations(self, suffix: str) -> dict[str, list[str]]:
        operation, found = self.request.operation, dict[str, list[str]]()
        for name in self.layouts:
            if (owner := name.removesuffix(suffix)) == name:
                continue
            attribute = f"{suffix[1:].replace('_', '-')}s"
            if owner.startswith("post"):
                attribute = f"post-op-{attribute}"
            elif name == "src_scale" and operation.name in _SCALED_AFTER:
                attribute = "prescales"
            label = {"src": "src0", "weights": "wei", "value": "val"}.get(owner, owner)
            label = f"m{owner}" if operation.takes_list and owner.startswith("src") else label
            found.setdefault(attribute, []).append(self._quantization(name, label))
        return found

    def attributes(self) -> str:
        permissions, found = dict(self.request.permissions), dict[str, list[str]]()
        for keyword, attribute in (("fpmath", "fpmath"), ("accumulation", "acc-mode")):
            if keyword in permissions:
                found[attribute] = [permissions[keyword]]
        if "rounding_seed" in self:
            found["rounding-mode"] = [f"{name}:stochastic" for name in self._rounded]
        found |= self._quantizations("_scale") | self._quantizations("_zero_point")
        if scaling := self.request.scaling:
            found.setdefault("scales", []).append(self._computed_scale())
            found |= {} if scaling.symmetric else {"dynamic-zero-points": ["dst"]}
        if steps := self.request.post_ops:
            found["post-ops"] = [self._post_op(f"post{n}", step) for n, step in enumerate(steps)]
        if "dropout_p" in self:
            mask = self._tag("dst.mask") if "dst.mask" in self else "undef"
            found["dropout"] = [f"{mask}:s64:1:0"]  # It has an offset, and no host scalars.
        return " ".join(f"attr-{name}:{'+'.join(parts)}" for name, parts in found.items())
