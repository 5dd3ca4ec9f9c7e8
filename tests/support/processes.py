"""Run Python in a new process, for what is read once, or could take the tests down with it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PATIENCE_SECONDS = 120
"""Only a hang takes this long, even under an emulator."""


def run_python(script, **variables):
    """What the script prints. It has `np` and `pf`, and must end well and without a warning."""
    program = "import numpy as np\nimport primforge as pf\n" + textwrap.dedent(script)
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
