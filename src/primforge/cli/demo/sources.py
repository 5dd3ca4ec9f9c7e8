"""Where a model's weights come from: the hub, a folder, or a seed.

The libraries that fetch and read them are optional, so they are imported late.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

import primforge as pf
from primforge.cli.demo.model import Floats

Loaded = TypeVar("Loaded")

_PATIENCE_SECONDS = 10.0


class Unavailable(pf.Error):
    """The model cannot be had on this machine as it is now."""


@dataclass(frozen=True)
class Source(Generic[Loaded]):
    name: str
    """On the hub."""
    kind: str
    files: tuple[str, ...]
    megabytes: int
    packages: tuple[str, ...]
    read: Callable[..., Loaded]
    """From a name to show, and the path of each file."""

    def chosen(
        self, folder: Path | None, is_seeded: bool, seeded: Callable[[], Loaded], outcome: str
    ) -> Loaded:
        """`outcome` is what random weights spoil, as in "the ranking means"."""
        if folder is not None:
            return self.from_folder(folder)
        if not is_seeded:
            try:
                return self.from_hub()
            except Unavailable as reason:
                print(f"No pretrained weights: {reason}")
        print(f"Running the same model on seeded weights. The times hold; {outcome} nothing.")
        return seeded()

    def from_hub(self) -> Loaded:
        require("huggingface_hub", *self.packages)
        # The libraries raise many unrelated types, down to a bare Exception.
        try:
            paths = self._cached() or self._downloaded()
        except Exception as error:
            raise Unavailable(f"{self.name} cannot be downloaded ({describe(error)}).") from error
        try:
            return self.read(self.name, *paths)
        except Exception as error:
            raise Unavailable(
                f"the files in {paths[0].parent} cannot be read ({describe(error)}). "
                "Delete the model from that cache to download it again."
            ) from error

    def from_folder(self, folder: Path) -> Loaded:
        require(*self.packages)
        try:
            return self.read(str(folder), *(folder / name for name in self.files))
        except Exception as error:
            raise pf.InvalidArgument(
                f"--model is {str(folder)!r}, which cannot be read ({describe(error)}): it must be "
                f"a folder with {', '.join(self.files)} of a {self.kind} such as {self.name}."
            ) from error

    def _cached(self) -> Sequence[Path] | None:
        from huggingface_hub import try_to_load_from_cache

        found = [try_to_load_from_cache(self.name, name) for name in self.files]
        paths = [Path(path) for path in found if isinstance(path, str)]
        return paths if len(paths) == len(self.files) else None

    def _downloaded(self) -> Sequence[Path]:
        from huggingface_hub import hf_hub_download

        _check_hub_answers(self.name, self.files[0])
        print(f"Downloading {self.name} ({self.megabytes} MB), once.", flush=True)
        return [Path(hf_hub_download(self.name, name)) for name in self.files]


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise Unavailable(
            f"the [demo] extra is not installed (missing: {', '.join(missing)}). "
            "In the checkout, run: pip install '.[demo]'"
        )


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def read_weights(file: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Floats]:
    from safetensors.numpy import load_file

    stored = load_file(file)
    for key, shape in shapes.items():
        if key not in stored or stored[key].shape != shape:
            raise ValueError(f"{file.name} has no {key} of shape {shape}")
    return {key: stored[key].astype(np.float32, copy=False) for key in shapes}


def _check_hub_answers(model: str, file: str) -> None:
    """A download retries for minutes, and a name look-up has no timeout, so ask on a thread."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(model, file), timeout=_PATIENCE_SECONDS)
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
