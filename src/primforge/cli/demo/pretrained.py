"""Read the pretrained sentence encoder. Its readers are optional, so they are imported late."""

from __future__ import annotations

import json
from pathlib import Path

import primforge as pf
from primforge.cli.demo.model import Model, Sizes
from primforge.cli.demo.sources import Source, read_weights

_SIZES_IN_CONFIG = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "vocabulary": "vocab_size",
    "positions": "max_position_embeddings",
    "token_types": "type_vocab_size",
}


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
    from tokenizers import Tokenizer

    sizes = _sizes(config_file)
    weights = read_weights(weights_file, sizes.weight_shapes())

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


SOURCE = Source(
    "sentence-transformers/all-MiniLM-L6-v2",
    "BERT model",
    ("config.json", "tokenizer.json", "model.safetensors"),
    megabytes=90,
    packages=("safetensors", "tokenizers"),
    read=_read,
)
