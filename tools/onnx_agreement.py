"""Compare the outputs of the models in a folder with ONNX Runtime's, at several sizes.

With --engine, that engine is compared with our CPU engine instead. The exit status is 1 if a model
is off by more than 1e-4 of its largest output, or one named "quantized" has a cosine under 0.995.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

from primforge.onnx import Session

TEXT_SIZES = [(1, 1), (1, 8), (3, 37), (1, 128), (2, 300)]
IMAGE_SIZES = [(1, None), (3, None)]


def feeds_for(session, batch, length):
    """Random pixels, or random tokens of which the last row's second half is masked."""
    random, feeds = np.random.default_rng(0), {}
    for each in session.get_inputs():
        if length is None:
            feeds[each.name] = random.standard_normal((batch, *each.shape[1:]), np.float32)
        elif each.name == "input_ids":
            feeds[each.name] = random.integers(1000, size=(batch, length))
        else:
            feeds[each.name] = np.full((batch, length), each.name == "attention_mask", np.int64)
            feeds[each.name][1:][-1:, length // 2 + 1 :] = 0
    return feeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as tools/export_models.py filled it")
    parser.add_argument("--engine")
    options, failures = parser.parse_args(), 0
    for path in sorted(options.folder.glob("*.onnx")):
        if options.engine:
            peer = Session(path)
        else:
            import onnxruntime

            peer = onnxruntime.InferenceSession(path)
        session = Session(path, options.engine)
        is_text = any(each.name == "input_ids" for each in session.get_inputs())
        for batch, length in TEXT_SIZES if is_text else IMAGE_SIZES:
            feeds = feeds_for(session, batch, length)
            found, wanted = (each.run(None, feeds)[0].astype(float) for each in (session, peer))
            error = np.abs(found - wanted).max() / np.abs(wanted).max()
            cosine = np.vdot(found, wanted) / np.linalg.norm(found) / np.linalg.norm(wanted)
            agrees = cosine >= 0.995 if "quantized" in path.stem else error <= 1e-4
            failures += not agrees
            size = f"{batch} x {length}" if length else str(batch)
            line = f"{path.stem:28} {size:8} error {error:.1e}  cosine {cosine:.5f}"
            print(line + "  too far" * (not agrees), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
