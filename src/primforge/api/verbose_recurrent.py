"""A recurrent network, or its backward pass, in a log.

oneDNN has one tensor for the like weights of all layers and directions. The first stands for it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from primforge.api.operations import RNN
from primforge.api.request import Request
from primforge.api.resolve import Placed
from primforge.api.verbose_tensors import GRADIENT, Fields, Tensors, activation, number
from primforge.core.layout import Layout
from primforge.ops.backward.operation import SAVED, Backward
from primforge.ops.recurrent import network
from primforge.ops.recurrent.settings import Settings
from primforge.ops.sizes import example

# By key: oneDNN's name, and its tags for a tensor of ours that lies by rows and by columns.
_WEIGHTS = {
    "layer": ("wei_layer", "abdec", "abcde"),
    "iter": ("wei_iter", "abdec", "abcde"),
    "peephole": ("wei_peephole", "abcd", "abdc"),
    "projection": ("wei_proj", "abdc", "abcd"),
    "bias": ("bias", "abcd", "abcd"),
}


def _is_default(function: tuple[Any, ...], name: str) -> bool:
    return activation(*function) == activation(name, None, None)


class RecurrentLine(Tensors):
    """Only the source and the result have attributes in oneDNN's words."""

    def __init__(
        self, request: Request, placed: Mapping[str, Placed], chosen: Collection[str]
    ) -> None:
        operation, parameters = request.operation, request.parameters
        self._is_backward = isinstance(operation, Backward)
        self._overwrites = isinstance(operation, Backward) and not operation.accumulates(parameters)
        *settings, saves = parameters[0] if self._is_backward else parameters
        self._settings = Settings(*settings)
        self.direction = "forward_training" if saves else "forward_inference"
        outlines = {
            name: each.outline()
            for name, each in placed.items()
            if not name.startswith(("dst", "diff_", SAVED))
        }
        self._sizes = network.sizes_of(self._settings, outlines)
        seen = dict(placed)
        if self._is_backward:
            self.direction = "backward"
            seen = {
                f"{name[4:]}{GRADIENT}" if name.startswith("dst.") else name: each
                for name, each in placed.items()
            }
            # The call does not read the forward results, so these are as they are by default.
            for field, each in network.result_outlines(
                self._settings, outlines, self._sizes
            ).items():
                shape = list(map(example, each.shape))
                name = field if field == "dst" else f"dst.{field}"
                seen[name] = Placed(each.dtype, each.arrangement.layout(shape))
        self._placed = seen
        shown = {
            name: each._replace(layout=self._by_layer_and_direction(name, each.layout))
            for name, each in seen.items()
            if not name.startswith(("weights", "hidden_"))
        }
        super().__init__(
            request._replace(operation=RNN),
            shown,
            chosen,
            ["diff_src", "diff_weights"] if self._is_backward else ["dst"],
        )

    def _by_layer_and_direction(self, name: str, layout: Layout) -> Layout:
        if not name.removesuffix(GRADIENT).endswith("state") or len(layout.shape) == 4:
            return layout
        if layout.is_blocked:
            return layout.permute((0, None, 1, 2))
        tracks, strides = len(self._settings.reversals), [it.stride for it in layout.dimensions]
        shape = self._sizes.layers, tracks, *layout.shape[1:]
        return Layout.strided(shape, [strides[0] * tracks, *strides])

    def _present(self, name: str, label: str) -> list[str]:
        return [self.descriptor(name, label)] if name in self else []

    def _weights(self, prefix: str, suffix: str) -> Iterator[str]:
        first: dict[str, str] = {}
        for name in network.weight_names(each.removesuffix(suffix) for each in self._placed):
            if name + suffix in self._placed:
                first.setdefault(name.rpartition(".")[2].removeprefix("iter_"), name + suffix)
        for key, (label, *tags) in _WEIGHTS.items():
            if key in first:
                dtype, layout = self._placed[first[key]]
                tag = tags[layout.memory_order() == (1, 0) and 1 not in layout.shape]
                properties = "a" * (first[key] in self._chosen or layout.is_blocked)
                yield f"{prefix}{label}:{dtype.name}:{properties}:blocked:{tag}::f0"

    def _descriptors(self, prefix: str, suffix: str, result: str, state: str) -> list[str]:
        return [
            *self._present(f"src{suffix}", f"{prefix}src_layer"),
            *self._present(f"state{suffix}", f"{prefix}src_iter"),
            *self._weights(prefix, suffix),
            *self._present(result, f"{prefix}dst_layer"),
            *self._present(state, f"{prefix}dst_iter"),
        ]

    def _beyond_onednn(self) -> Iterator[str]:
        settings = self._settings
        if settings.join == "each_layer" and len(settings.reversals) > 1 and self._sizes.layers > 1:
            yield "join:each_layer"
        is_usual = all(map(_is_default, settings.functions, settings.cell.functions))
        if len(settings.functions) > 1 and not is_usual:
            yield f"activations:{'+'.join(name for name, _, _ in settings.functions)}"
        if settings.clip is not None:
            yield f"clip:{number(settings.clip)}"
        for key, label in (("layer", "scaling"), ("projection", "scaling_proj")):
            if scale := self._placed.get(f"{network.weight_name(0, 0, key)}_scale"):
                is_single = all(size == 1 for size in scale.layout.shape)
                yield f"{label}:{'common' if is_single else 'per_oc'}"

    def fields(self) -> Fields:
        settings, sizes = self._settings, self._sizes
        descriptors = self._descriptors("", "", "dst", "dst.state")
        if self._is_backward:
            descriptors += self._descriptors("diff_", GRADIENT, "diff_dst", "diff_state")
        descriptors += self._present("lengths", "lengths")
        function = (
            activation(*settings.functions[0])[0] if len(settings.functions) == 1 else "undef"
        )
        direction = "unidirectional_" * (len(settings.reversals) == 1) + settings.direction
        auxiliary = [f"alg:{settings.kind}", f"direction:{direction}", f"activation:{function}"]
        auxiliary += [f"flags:{'O' * self._overwrites}", *self._beyond_onednn()]
        return Fields(
            descriptors,
            f"l{sizes.layers}t{sizes.steps}mb{sizes.batch}sic{sizes.first}"
            f"slc{self.shape('src')[2]}dhc{sizes.hidden}dic{sizes.output}",
            " ".join(auxiliary),
        )
