"""Run ONNX models: `primforge.onnx.Session("model.onnx").run(None, feeds)`."""

from importlib.util import find_spec as _find_spec

from primforge.core.errors import Unsupported as _Unsupported

if _find_spec("onnx") is None:
    raise _Unsupported(
        "Reading ONNX files needs the onnx package, which is missing. "
        'In the checkout, run: pip install ".[onnx]"'
    )

from primforge.onnx.backend import Backend
from primforge.onnx.session import Session

__all__ = ["Backend", "Session"]
