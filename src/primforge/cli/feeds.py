"""The inputs of `primforge run`: those in files, and random ones for the rest."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import primforge as pf
from primforge.core.errors import unknown_name

if TYPE_CHECKING:
    from primforge.onnx import Session
    from primforge.onnx.arguments import Argument


def _read(given: str, names: Sequence[str]) -> tuple[dict[str, Any], str]:
    name, _, path = given.partition("=") if "=" in given else ("", "", given)
    if Path(given).exists():
        name, path = "", given
    try:
        found = np.load(path, allow_pickle=False)
        if not isinstance(found, np.ndarray):
            with found:
                return ({name: found[name]} if name else dict(found)), path
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise pf.InvalidArgument(
            f"--input {given} cannot be read ({error}): it must be a .npy or .npz file of numbers. "
            "Write it with numpy.save or numpy.savez."
        ) from error
    if not name and len(names) != 1 and Path(path).stem not in names:
        raise pf.InvalidArgument(
            f"--input {given} does not say which of {list(names)} it is. Pass NAME={path}."
        )
    return {name or (names[0] if len(names) == 1 else Path(path).stem): found}, path


def _named_sizes(given: Sequence[str], inputs: Sequence[Argument]) -> dict[str, int]:
    known = {size: None for each in inputs for size in each.shape if isinstance(size, str)}
    sizes = {}
    for each in given:
        name, _, count = each.rpartition("=")
        if not name or not count.isdecimal():
            raise pf.InvalidArgument(f"--size is {each!r}: it must be NAME=COUNT, as in batch=8.")
        if not known:
            raise pf.InvalidArgument(f"--size is {each!r}, and the model names no size. Omit it.")
        if name not in known:
            raise unknown_name("a name in --size", name, known)
        sizes[name] = int(count)
    return sizes


def _random(argument: Argument, sizes: Mapping[str, int], generator: np.random.Generator) -> Any:
    """Integers are 0 or 1, which suits tokens, their types and masks alike."""
    if argument.dtype is None or not argument.type.startswith("tensor"):
        raise pf.InvalidArgument(
            f"The input {argument.name!r} is a {argument.type}, and this command feeds only "
            "tensors. Use primforge.onnx.Session."
        )
    shape = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in argument.shape]
    try:
        if argument.dtype.kind in "biu":
            return generator.integers(2, size=shape).astype(argument.dtype)
        return generator.standard_normal(shape, np.float32).astype(argument.dtype)
    except ValueError as error:
        raise pf.InvalidArgument(f"The input {argument.name!r}, {shape}, is too large.") from error


def feeds_for(
    session: Session, files: Sequence[str], sizes: Sequence[str], seed: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """An array for every input, and where each came from."""
    inputs, feeds, sources = session.get_inputs(), {}, {}
    for given in files:
        arrays, path = _read(given, [each.name for each in inputs])
        feeds.update(arrays)
        sources.update(dict.fromkeys(arrays, path))
    named = {
        size: count
        for each in inputs
        if each.name in feeds
        for size, count in zip(each.shape, np.shape(feeds[each.name]), strict=False)
        if isinstance(size, str)
    } | _named_sizes(sizes, inputs)
    generator = np.random.default_rng(seed)
    for each in inputs:
        if each.name not in feeds and not each._is_optional:
            feeds[each.name], sources[each.name] = _random(each, named, generator), "random"
    return feeds, sources
