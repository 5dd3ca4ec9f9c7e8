"""The names of a recurrent network's tensors, and the rules that their shapes obey."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from primforge.core.dtypes import F32, DType, packed
from primforge.core.errors import InvalidArgument
from primforge.ops.operation import Outline, Outlines, row_major
from primforge.ops.recurrent.settings import Settings
from primforge.ops.sizes import Shape, Size, agree, known

MATRICES = ("layer", "iter", "projection")
KEYS = (*MATRICES, "bias", "iter_bias", "peephole")
HIDDEN = ("hidden_scale", "hidden_zero_point")
_WEIGHT = re.compile(rf"weights\[(0|[1-9][0-9]{{0,5}})\]\[([01])\]\.({'|'.join(KEYS)})")


def weight_name(layer: int, direction: int, key: str) -> str:
    return f"weights[{layer}][{direction}].{key}"


def place_of(name: str) -> tuple[int, int, str] | None:
    """The layer, the direction and the key of one of the weights; None for any other name."""
    found = _WEIGHT.fullmatch(name)
    return (int(found[1]), int(found[2]), found[3]) if found else None


def weight_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if place_of(name)]


class Sizes(NamedTuple):
    steps: Size
    batch: Size
    layers: int
    hidden: int
    """Of a gate, and of the cell state."""
    output: int
    """Of one direction: the projection's, if there is one."""
    first: int
    """Of the initial state. Only with a single step may it differ from `output`."""


def _expect(tensors: Outlines, name: str, meaning: str, way_out: str, *shapes: Shape) -> None:
    if name not in tensors:
        return
    given = tensors[name].shape
    if not any(len(given) == len(each) and all(map(agree, given, each)) for each in shapes):
        raise InvalidArgument(
            f"{name} is {given}: it must be {meaning}, which is "
            f"{' or '.join(map(str, shapes))} here. {way_out}"
        )


def _matrix(tensors: Outlines, name: str) -> tuple[int, int]:
    if name not in tensors:
        raise InvalidArgument(
            f"{name} is missing: each direction of each layer needs its layer and iter weights, "
            "and a projection if any other has one. Add it, or check direction."
        )
    match tensors[name].shape:
        case int() as rows, int() as columns:
            return rows, columns
    raise InvalidArgument(
        f"{name} is {tensors[name].shape}: it must be a matrix (out, in), of fixed sizes. "
        "Put the gates one after another along its first axis."
    )


def _layers(settings: Settings, tensors: Outlines) -> int:
    places = [place for name in tensors if (place := place_of(name))]
    if any(direction >= len(settings.reversals) for _, direction, _ in places):
        raise InvalidArgument(
            f"weights has two directions, and direction is {settings.direction!r}, which runs "
            "one. Pass direction='bidirectional_concat', or one dict for each layer."
        )
    of_lstms = [name for name in tensors if name.endswith(("peephole", "projection", "cell_state"))]
    if of_lstms and not settings.cell.is_lstm:
        raise InvalidArgument(
            f"{of_lstms[0]} is given, and cell is {settings.kind}: only an LSTM has that. "
            "Leave it out, or pass cell='lstm'."
        )
    if ("attention" in tensors) != settings.cell.attends:
        raise InvalidArgument(
            f"attention is {'missing' if settings.cell.attends else 'given'}, and cell is "
            f"{settings.kind}: an AUGRU needs one of (steps, batch), and no other cell takes it. "
            "Change one of the two."
        )
    return 1 + max((layer for layer, _, _ in places), default=0)


def _check_weights(settings: Settings, tensors: Outlines, sizes: Sizes, projects: bool) -> None:
    hidden, gates = sizes.hidden, len(settings.cell.gates) * sizes.hidden
    widens = settings.concatenates and settings.join == "each_layer"
    transpose = "If it is (in, out), pass its transpose."
    for layer in range(sizes.layers):
        width = sizes.output * (1 + widens) if layer else tensors["src"].shape[2]
        for direction in range(len(settings.reversals)):
            name = {key: weight_name(layer, direction, key) for key in KEYS}
            for key in MATRICES[: 2 + projects]:
                _matrix(tensors, name[key])
            hint = "Check direction and join, which decide a later layer's input."
            _expect(
                tensors, name["layer"], "(gates x hidden, input)", hint if layer else transpose,
                (gates, width),
            )  # fmt: skip
            alike = "All layers and directions have the sizes of the first."
            _expect(tensors, name["iter"], "(gates x hidden, state)", alike, (gates, sizes.first))
            _expect(
                tensors, name["projection"], "(state, hidden)", transpose, (sizes.output, hidden)
            )
            _expect(tensors, name["peephole"], "(3, hidden)", alike, (3, hidden), (3 * hidden,))
            longer = [(gates + hidden,)] * settings.cell.resets_late
            apart = "Give the bias of the state's product as iter_bias."
            _expect(tensors, name["bias"], "(gates x hidden,)", apart, (gates,), *longer)
            _expect(tensors, name["iter_bias"], "(gates x hidden,)", alike, (gates,))


def state_shape(
    settings: Settings, tensors: Outlines, name: str, sizes: Sizes, width: int
) -> Shape:
    """PyTorch's, unless the tensor `name` keeps the layers and the directions apart."""
    counts = sizes.layers, len(settings.reversals)
    is_apart = name in tensors and len(tensors[name].shape) == 4
    return (*(counts if is_apart else [counts[0] * counts[1]]), sizes.batch, width)


def _check_sequences(settings: Settings, tensors: Outlines, sizes: Sizes) -> Sizes:
    steps, batch = sizes[:2]
    for name, width in (("state", sizes.first), ("cell_state", sizes.hidden)):
        shape = state_shape(settings, tensors, name, sizes, width)
        _expect(
            tensors, name, "(layers x directions, batch, size)", "Leave it out for zeros.", shape
        )
        batch = known(batch, tensors[name].shape[-2]) if name in tensors else batch
    _expect(
        tensors,
        "attention",
        "(steps, batch)",
        "Give one number for each step of each sequence.",
        (steps, batch),
        (steps, batch, 1),
    )
    _expect(tensors, "lengths", "(batch,)", "Give one for each sequence.", (batch,))
    if "lengths" in tensors and not tensors["lengths"].dtype.is_integer:
        raise InvalidArgument(
            f"lengths is {tensors['lengths'].dtype.name}: it counts steps, so it must be of an "
            "integer type. Convert it to s32."
        )
    if sizes.first != sizes.output and (
        settings.cell.is_gru or "lengths" in tensors or not agree(steps, 1)
    ):
        raise InvalidArgument(
            f"{weight_name(0, 0, 'iter')} takes a state of {sizes.first}, and a {settings.kind} "
            f"with these weights gives one of {sizes.output}: each step feeds the next, so they "
            "must be equal. Check cell, and that the weights are (gates x hidden, state)."
        )
    return sizes._replace(batch=batch)


def sizes_of(settings: Settings, tensors: Outlines) -> Sizes:
    """Check every input."""
    if len(source := tensors["src"].shape) != 3:
        raise InvalidArgument(
            f"src is {source}: it must be (steps, batch, channels). Give a single sequence a "
            "batch of 1, as in src[:, None]."
        )
    layers, count = _layers(settings, tensors), len(settings.cell.gates)
    rows, first = _matrix(tensors, weight_name(0, 0, "iter"))
    if rows % count:
        raise InvalidArgument(
            f"{weight_name(0, 0, 'iter')} is {rows, first}, and {settings.kind} has {count} "
            "gates: it must be (gates x hidden, state). Check cell, or pass its transpose."
        )
    projects = any(name.endswith(".projection") for name in tensors)
    output = _matrix(tensors, weight_name(0, 0, "projection"))[0] if projects else rows // count
    sizes = Sizes(source[0], source[1], layers, rows // count, output, first)
    sizes = _check_sequences(settings, tensors, sizes)
    _check_weights(settings, tensors, sizes, projects)
    for name in (each for each in HIDDEN if each in tensors):
        if not all(agree(size, 1) for size in tensors[name].shape):
            raise InvalidArgument(
                f"{name} has shape {tensors[name].shape}: it must be a single number."
            )
        if "hidden_scale" not in tensors or not is_eight_bit(tensors["src"].dtype):
            raise InvalidArgument(
                f"{name} is given, and src is {tensors['src'].dtype.name}: the state is held in 8 "
                "bits only if src is u8 or s8, and has a hidden_scale or one src_scale. Leave it "
                "out, or quantize src and give hidden_scale."
            )
    return sizes


def is_eight_bit(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits == 8


def saved_widths(settings: Settings, sizes: Sizes) -> dict[str, int]:
    """What lies side by side along the workspace's last axis. Gates are not yet activated."""
    gates = len(settings.cell.gates) * sizes.hidden
    return {
        "gates": gates,
        "late": gates * settings.cell.resets_late,
        "cells": sizes.hidden * settings.cell.is_lstm,
        "outputs": sizes.output,
    }


def workspace_shape(settings: Settings, sizes: Sizes) -> Shape:
    width = sum(saved_widths(settings, sizes).values())
    return sizes.layers * len(settings.reversals), sizes.steps, sizes.batch, width


def result_outlines(settings: Settings, tensors: Outlines, sizes: Sizes) -> dict[str, Outline]:
    source = tensors["src"]
    dtype = source.dtype if source.dtype.is_float and source.dtype.bits > 8 else F32
    shape = sizes.steps, sizes.batch, sizes.output * (1 + settings.concatenates)
    # The channels stay innermost, and a source whose batch is outermost gives a result like it.
    order = (*(axis for axis in source.arrangement.order if axis != 2), 2)
    results = {"dst": Outline(shape, dtype, row_major(3)._replace(order=order))}
    widths = {"state": sizes.output, "cell_state": sizes.hidden}
    for name in list(widths)[: 1 + settings.cell.is_lstm]:
        own = state_shape(
            settings, tensors, name if name in tensors else "state", sizes, widths[name]
        )
        given = tensors[name].dtype if name in tensors else dtype
        is_usable = given.is_float or (name == "state" and quantizer_of(tensors) is not None)
        results[name] = Outline(own, packed(given) if is_usable else dtype, row_major(len(own)))
    return results


def quantizer_of(tensors: Outlines) -> str | None:
    """If the hidden state is held in 8 bits, whose scale and zero point it has."""
    if "hidden_scale" in tensors:
        return "hidden"
    factors = [tensors[name] for name in ("src_scale", "src_zero_point") if name in tensors]
    is_single = all(size == 1 for each in factors for size in each.shape)
    return (
        "src"
        if is_eight_bit(tensors["src"].dtype) and "src_scale" in tensors and is_single
        else None
    )
