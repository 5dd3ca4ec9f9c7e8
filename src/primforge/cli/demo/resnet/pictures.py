"""The model's input, from an image file or made up, as models trained on ImageNet expect it."""

from __future__ import annotations

import warnings

import numpy as np

import primforge as pf
from primforge.cli.demo.model import Floats
from primforge.cli.demo.resnet.model import SIDE
from primforge.cli.demo.sources import describe, require

_KEPT_SHARE = 0.875
"""Of the shorter side, around the centre."""
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _normalized(colours: Floats) -> Floats:
    """From (height, width, 3) between 0 and 1 to a batch of one."""
    return np.ascontiguousarray(((colours - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None], "f4")


def generated() -> Floats:
    """An orange ball with a highlight, on a gradient."""
    rows, columns = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j][..., None]
    light = np.exp(-3 * ((rows + 0.2) ** 2 + (columns + 0.2) ** 2))
    ball = np.array([0.8, 0.35, 0.0]) + light * [0.2, 0.35, 0.2]
    ground = np.array([0.8, 0.85, 0.9]) - 0.1 * rows
    return _normalized(np.where(rows**2 + columns**2 < 0.45, ball, ground))


def _colours(path: str) -> Floats:
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Converting would make all but the darkest white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        (width, height), half = image.size, min(image.size) * _KEPT_SHARE / 2
        box = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
        square = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, box)
    return np.asarray(square, np.float32) / np.float32(255)


def from_file(path: str) -> Floats:
    require("PIL")
    try:
        with warnings.catch_warnings(action="ignore"):  # They are of metadata that is not used.
            return _normalized(_colours(path))
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise pf.InvalidArgument(
            f"IMAGE is {path!r}, which cannot be read ({describe(error)}): it must be an image "
            "file, such as a JPEG or a PNG. Leave it out for a generated picture."
        ) from error
