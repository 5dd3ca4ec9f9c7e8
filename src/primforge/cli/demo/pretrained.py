"""Fetch and read the pretrained model. Its readers are optional, so they are imported late."""

from __future__ import annotations

import json
import queue
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import primforge as pf
from primforge.cli.demo.model import Model, Sizes

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")

_PATIENCE_SECONDS = 10.0
_SIZES_IN_CONFIG = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "vocabulary": "vocab_size",
    "positions": "max_position_embeddings",
    "token_types": "type_vocab_size",
}


class Unavailable(pf.Error):
    """The model cannot be had on this machine as it is now."""


def from_hub() -> Model:
    _require("huggingface_hub", "safetensors", "tokenizers")
    # The libraries raise many unrelated types, down to a bare Exception.
    try:
        paths = _cached() or _downloaded()
    except Exception as error:
        raise Unavailable(f"{NAME} cannot be downloaded ({_describe(error)}).") from error
    try:
        return _read(NAME, *paths)
    except Exception as error:
        raise Unavailable(
            f"the files in {paths[0].parent} cannot be read ({_describe(error)}). "
            "Delete the model from that cache to download it again."
        ) from error


def from_folder(folder: Path) -> Model:
    _require("safetensors", "tokenizers")
    try:
        return _read(str(folder), *(folder / name for name in FILES))
    except Exception as error:
        raise pf.InvalidArgument(
            f"--model is {str(folder)!r}, which cannot be read ({_describe(error)}): "
            f"it must be a folder with {', '.join(FILES)} of a BERT model such as {NAME}."
        ) from error


def _require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise Unavailable(
            f"the [demo] extra is not installed (missing: {', '.join(missing)}). "
            "In the checkout, run: pip install '.[demo]'"
        )


def _describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def _cached() -> Sequence[Path] | None:
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(NAME, name) for name in FILES]
    paths = [Path(path) for path in found if isinstance(path, str)]
    return paths if len(paths) == len(FILES) else None


def _downloaded() -> Sequence[Path]:
    from huggingface_hub import hf_hub_download

    _check_hub_answers()
    print(f"Downloading {NAME} (90 MB), once.", flush=True)
    return [Path(hf_hub_download(NAME, name)) for name in FILES]


def _check_hub_answers() -> None:
    """A download retries for minutes, and a name look-up has no timeout, so ask on a thread."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(NAME, FILES[0]), timeout=_PATIENCE_SECONDS)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        failure = outcome.get(timeout=_PATIENCE_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {_PATIENCE_SECONDS:g} seconds") from None
    if failure:
        raise failure


def _sizes(config_file: Path) -> Sizes:
    config = json.loads(config_file.read_bytes())
    for key, wanted in (("model_type", "bert"), ("hidden_act", "gelu")):
        if config.get(key) != wanted:
            raise ValueError(f"{key} is {config.get(key)!r}, not {wanted!r}")
    numbers = {field: int(config[key]) for field, key in _SIZES_IN_CONFIG.items()}
    if min(numbers.values()) < 1 or numbers["width"] % numbers["heads"]:
        raise ValueError("sizes must be positive, and the heads must divide hidden_size")
    return Sizes(**numbers, epsilon=float(config["layer_norm_eps"]))


def _read(name: str, config_file: Path, tokenizer_file: Path, weights_file: Path) -> Model:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    sizes, stored = _sizes(config_file), load_file(weights_file)
    weights = {}
    for key, shape in sizes.weight_shapes().items():
        if key not in stored or stored[key].shape != shape:
            raise ValueError(f"{weights_file.name} has no {key} of shape {shape}")
        weights[key] = stored[key].astype(np.float32, copy=False)

    settings = Tokenizer.from_file(tokenizer_file)
    # The file asks for 128 tokens always, but we pad to the longest text and say when we cut one.
    settings.padding = settings.truncation = None
    tokenizer = settings.compile()

    def tokenize(text: str) -> list[int]:
        tokens = tokenizer.encode(text).ids
        if not tokens or max(tokens) >= sizes.vocabulary:
            raise pf.InvalidArgument(f"{tokenizer_file} does not belong to the weights beside it.")
        return tokens

    return Model(name, sizes, weights, tokenize)
