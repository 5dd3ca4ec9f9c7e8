"""`primforge demo`: a pretrained model on our primitives, checked and timed."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from pathlib import Path

import primforge as pf
from primforge.cli.demo import resnet, sentences
from primforge.cli.demo.precision import PRECISIONS

SUMMARY = "Rank sentences or classify an image with a pretrained model, checked against NumPy."

_RESNET = "resnet50"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subject",
        nargs="?",
        metavar="QUERY|IMAGE",
        help=f"the text to rank sentences against (default: {sentences.QUERY}), or for a ResNet "
        "an image file (default: a generated picture)",
    )
    parser.add_argument(
        "--sentence",
        action="append",
        dest="sentences",
        metavar="TEXT",
        help="a sentence to rank instead of the built-in ones; repeat it for more",
    )
    parser.add_argument(
        "--engine", default="cpu", help="cpu (the default), cuda or opencl, perhaps with :NUMBER"
    )
    parser.add_argument(
        "--dtype",
        choices=PRECISIONS,
        default="f32",
        help="of the sentence encoder's weights: f32 (the default), or a type to compare with it",
    )
    parser.add_argument(
        "--model",
        metavar=f"{_RESNET}|FOLDER",
        help=f"{_RESNET} classifies an image; a folder holds a BERT model or a ResNet as Hugging "
        "Face saves it, and nothing is downloaded",
    )
    parser.add_argument(
        "--seeded", action="store_true", help="use random weights, and download nothing"
    )


def _holds_a_resnet(folder: Path) -> bool:
    """What is wrong with any other folder is reported when it is read."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads((folder / "config.json").read_bytes())["model_type"] == "resnet")
    return False


def run(options: argparse.Namespace) -> int:
    if options.model is None:
        return sentences.run(options, None)
    folder = Path(options.model)
    if options.model == _RESNET and not os.path.isfile(folder / "config.json"):
        return resnet.run(options, None)
    if not os.path.exists(folder):
        raise pf.InvalidArgument(
            f"--model is {options.model!r}: it must be {_RESNET}, or a folder that exists. "
            "Leave it out for the sentence encoder."
        )
    if options.seeded:
        raise pf.InvalidArgument("--seeded uses no files, and --model is a folder. Give only one.")
    return (resnet.run if _holds_a_resnet(folder) else sentences.run)(options, folder)
