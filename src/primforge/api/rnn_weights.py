"""A recurrent network's nested weights as tensors by name, which is all that a call knows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from primforge.core import checks
from primforge.core.errors import Error, InvalidArgument
from primforge.core.foreign import plain_list, plain_text, shown
from primforge.ops.recurrent.network import KEYS, MATRICES, weight_name

_KEYS = (*KEYS, *(key + suffix for key in MATRICES for suffix in ("_scale", "_zero_point")))
_MOST_LAYERS = 1024
_PYTORCH_KEYS = {
    "weight_ih": "layer",
    "weight_hh": "iter",
    "weight_hr": "projection",
    "bias_ih": "bias",
    "bias_hh": "iter_bias",
}
_PYTORCH_NAME = re.compile(rf"({'|'.join(_PYTORCH_KEYS)})_l([0-9]{{1,3}})(_reverse)?")


def _items(given: object, argument: str) -> dict[str, Any]:
    try:
        if isinstance(given, Mapping):
            return {plain_text(key): value for key, value in given.items() if value is not None}
    except Error:
        raise
    except Exception:
        pass
    raise InvalidArgument(
        f"{argument} is {shown(given)}: it must be a dict by {', '.join(KEYS)}. The weights of "
        "one layer and one direction are [[{'layer': ..., 'iter': ...}]]."
    )


def _from_pytorch(given: object) -> dict[str, Any]:
    found = {}
    for name, value in _items(given, "weights").items():
        if not (parts := _PYTORCH_NAME.fullmatch(name)):
            raise InvalidArgument(
                f"weights is a dict with the key {shown(name)}: it must be a list of layers, each "
                "a list of directions, or the state_dict() of PyTorch's RNN, LSTM or GRU. Wrap a "
                "single dict as [[weights]]."
            )
        found[weight_name(int(parts[2]), int(bool(parts[3])), _PYTORCH_KEYS[parts[1]])] = value
    return found


def named_weights(weights: object) -> dict[str, Any]:
    if isinstance(weights, Mapping):
        return _from_pytorch(weights)
    layers, found = plain_list(weights), {}
    if not layers or len(layers) > _MOST_LAYERS:
        raise InvalidArgument(
            f"weights is {shown(weights)}: it must be a list of 1 to {_MOST_LAYERS} layers, each "
            "a list with a dict for each direction, as in [[{'layer': w, 'iter': u, 'bias': b}]]."
        )
    for layer, entry in enumerate(layers):
        if not (directions := plain_list(entry)) or len(directions) > 2:
            raise InvalidArgument(
                f"weights[{layer}] is {shown(entry)}: it must be a list with a dict for each "
                "direction, of which there are one or two. Wrap a single dict in a list."
            )
        for direction, tensors in enumerate(directions):
            argument = f"weights[{layer}][{direction}]"
            for key, value in _items(tensors, argument).items():
                found[f"{argument}.{checks.choice(key, f'a key of {argument}', _KEYS)}"] = value
    return found


def checked_weights(weights: object) -> dict[str, Any]:
    """For a function or a constructor, which must be given all of them."""
    found = named_weights(weights)
    for layer, directions in enumerate(plain_list(weights) or ()):
        for name in (
            weight_name(layer, at, "layer") for at in range(len(plain_list(directions) or ()))
        ):
            if name not in found:
                raise InvalidArgument(
                    f"{name} is missing: each dict needs its layer and iter weights. Add them."
                )
    for name in found:
        if (owner := name.removesuffix("_scale").removesuffix("_zero_point")) not in found:
            raise InvalidArgument(
                f"{name} is given, and {owner} is not. Add it, or leave out both."
            )
    return found


def share_factors(options: dict[str, Any], tensors: dict[str, Any]) -> None:
    """`weights_scale` and `weights_zero_point` serve each matrix that has none of its own."""
    for suffix in ("_scale", "_zero_point"):
        if (value := options.pop("weights" + suffix, None)) is not None:
            for name in list(tensors):
                if name.endswith(MATRICES):
                    tensors.setdefault(name + suffix, value)
