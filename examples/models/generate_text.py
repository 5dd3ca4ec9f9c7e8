"""Generate text with GPT-2 on f32, 8-bit and 4-bit weights, and compare the three.

It needs the [demo] extra. All of the model's arithmetic is in primforge; NumPy holds the tensors.
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np

import primforge as pf

MODEL = "distilbert/distilgpt2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
# The type of each kind of weights, and the block of (inputs, outputs) that shares a scale.
FORMATS = {"f32": None, "s8": (-1, 1), "u4": (32, 1)}
# Taken from the logit of each token already in the text, or a model this small goes in circles.
REPEAT_PENALTY = 4
PARAGRAPH = (
    "The ferry to the island leaves twice a day in summer and only once in winter. Most of the "
    "people on board have known each other for years, and they sit in the same seats every "
    "morning. The crossing takes about an hour if the weather is good. When the wind comes from "
    "the north, the captain follows the coast for as long as he can before he turns toward the "
    "open water. There has been talk of building a bridge since the end of the war, but the money "
    "has never been found, and many of those who live there say that they would rather wait for "
    "the boat than see their roads full of cars."
)


def floats(*shape):
    return np.zeros(shape, np.float32)


class Decoder:
    """Reads a token at a time. Every call whose shapes never change is bound here, once."""

    def __init__(self, config, weights, dtype):
        self.weights, self.dtype, self.eps = weights, dtype, config["layer_norm_epsilon"]
        self.weight_bytes = 0
        width, heads, words = config["n_embd"], config["n_head"], weights["wte.weight"]
        self.hidden, normed, context = floats(1, width), floats(1, width), floats(1, width)
        projected, self.logits = floats(1, 3 * width), floats(1, len(words))
        self.query, self.key, self.value = projected.reshape(3, heads, 1, -1)
        self.context = context.reshape(heads, 1, -1)
        residual, gelu = pf.post.sum(), pf.post.eltwise("gelu_tanh")

        self.layers = []
        for index in range(config["n_layer"]):
            layer = f"h.{index}"
            inner = floats(1, len(weights[f"{layer}.mlp.c_fc.bias"]))
            cache = floats(2, heads, config["n_positions"], width // heads)
            before = [
                self.norm(f"{layer}.ln_1", normed),
                self.linear(f"{layer}.attn.c_attn", normed, projected),
            ]
            after = [
                self.linear(f"{layer}.attn.c_proj", context, self.hidden, residual),
                self.norm(f"{layer}.ln_2", normed),
                self.linear(f"{layer}.mlp.c_fc", normed, inner, gelu),
                self.linear(f"{layer}.mlp.c_proj", inner, self.hidden, residual),
            ]
            self.layers.append((before, cache, after))

        # Taking the mean word from every word moves all logits alike, so no probability changes.
        # But GPT-2's words have much in common, which would use up the levels of a 4-bit type.
        centred = pf.binary(words, pf.reduction(words, "mean", 0), "sub")
        self.head = [self.norm("ln_f", normed), self.product(centred.T, None, normed, self.logits)]

    def norm(self, name, out):
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        norm = pf.LayerNorm(pf.Desc.of(self.hidden), scale, shift, eps=self.eps)
        return norm.bind(self.hidden, out=out)

    def linear(self, name, src, out, *post_ops):
        matrix, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.product(matrix, bias, src, out, *post_ops)

    def product(self, matrix, bias, src, out, *post_ops):
        scaling = {}
        if group := FORMATS[self.dtype]:
            symmetric = self.dtype.startswith("s")
            narrow = pf.quantize(matrix, self.dtype, group, symmetric=symmetric, scale_dtype="f16")
            matrix, scaling = narrow.dst, {"weights_scale": narrow.scale}
            if not symmetric:
                scaling["weights_zero_point"] = narrow.zero_point
        product = pf.Matmul(pf.Desc.of(src), matrix, bias, post_ops=post_ops, **scaling)
        self.weight_bytes += sum(product.desc(name).nbytes for name in ("weights", *scaling))
        return product.bind(src, out=out)

    def attend(self, cache, position):
        cache[:, :, position : position + 1] = self.key, self.value
        keys, values = cache[:, :, : position + 1]
        scores = pf.matmul(self.query, keys.mT, src_scale=keys.shape[-1] ** -0.5)
        pf.matmul(pf.softmax(scores), values, out=self.context)

    def read(self, token, position):
        """The next token's logits, given this one and those read at the positions before it."""
        word, place = self.weights["wte.weight"][token], self.weights["wpe.weight"][position]
        pf.binary(word, place, "add", out=self.hidden[0])
        for before, cache, after in self.layers:
            for step in before:
                step()
            self.attend(cache, position)
            for step in after:
                step()
        for step in self.head:
            step()
        return self.logits[0]


def generate(decoder, prompt, count, end):
    """The tokens that follow the prompt, each the likeliest, and how many came in a second."""
    logits = decoder.logits[0]
    penalties = floats(len(logits))
    numbers = np.arange(len(logits), dtype=np.float32)
    # The index of the maximum is the largest number among the tokens that reach it.
    number = pf.post.binary("mul", numbers)

    for position, token in enumerate(prompt[:-1]):
        decoder.read(token, position)
    tokens, start = list(prompt), time.perf_counter()
    for _ in range(count):
        decoder.read(tokens[-1], len(tokens) - 1)
        penalties[tokens] = REPEAT_PENALTY
        penalties[end] = np.inf  # The text may not end early: each type is timed on as many tokens.
        pf.binary(logits, penalties, "sub", out=logits)
        best = pf.binary(logits, pf.reduction(logits, "max"), "eq", post_ops=[number])
        tokens.append(int(pf.reduction(best, "max")))
    return tokens[len(prompt) :], count / (time.perf_counter() - start)


def perplexity(decoder, tokens):
    logarithms = floats(len(tokens) - 1)
    for position, (token, following) in enumerate(itertools.pairwise(tokens)):
        logarithms[position] = pf.softmax(decoder.read(token, position), log=True)[following]
    inverse = [pf.post.custom(lambda mean: pf.math.exp(-mean))]
    return float(pf.reduction(logarithms, "mean", post_ops=inverse))


def load(folder):
    """The configuration, the tokenizer and the weights: from the folder, or else from the hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    paths = [folder / name if folder else Path(hf_hub_download(MODEL, name)) for name in FILES]
    config = json.loads(paths[0].read_bytes())
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError("it is not a GPT-2 model")
    weights = {
        name.removeprefix("transformer."): array.astype(np.float32, copy=False)
        for name, array in load_file(paths[2]).items()
    }
    return config, Tokenizer.from_file(paths[1]).compile(), weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help=f"instead of {MODEL}")
    options = parser.parse_args()
    try:
        config, tokenizer, weights = load(options.model)
    except ImportError as error:
        sys.exit(f"{error}. In the checkout, run: pip install '.[demo]'")
    except Exception as error:  # The readers raise many unrelated types.
        sys.exit(
            f"Cannot load {options.model or MODEL}: {error}\n"
            f"--model takes a folder with the {', '.join(FILES)} of a GPT-2 model."
        )

    positions, end = config["n_positions"], config["eos_token_id"]
    prompt = tokenizer.encode(options.prompt).ids or [end]
    paragraph = tokenizer.encode(PARAGRAPH).ids[:positions]
    if not 0 < options.tokens <= positions - len(prompt):
        parser.error(
            f"--tokens must be positive, and fit into the model's {positions} positions after "
            f"the prompt's {len(prompt)}"
        )

    figures = {}
    for dtype in FORMATS:
        decoder = Decoder(config, weights, dtype)
        # The first run plans attention for each length, which only the first type would pay for.
        generate(decoder, prompt, options.tokens, end)
        tokens, speed = generate(decoder, prompt, options.tokens, end)
        print(f"{dtype}: {tokenizer.decode(prompt + tokens)}\n", flush=True)
        figures[dtype] = speed, decoder.weight_bytes / 2**20, perplexity(decoder, paragraph)

    print(f"{'Weights':7}{'Tokens a second':>20}{'MiB':>20}{'Perplexity':>20}")
    for dtype, row in figures.items():
        pairs = zip(row, figures["f32"], strict=True)
        cells = [f"{value:.2f} ({value / baseline:.2f}x)" for value, baseline in pairs]
        print(f"{dtype:7}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()
