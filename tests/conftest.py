"""Set-up shared by every test.

PRIMFORGE_TEST_EXAMPLES multiplies the number of generated cases (0.1 under an emulator, 50 for a
long hunt), and PRIMFORGE_TEST_SEED picks other cases than the usual ones. With
`--hypothesis-profile unshrunk` a failing case is shown as found, without the compiling that
shrinking it takes.
"""

import atexit
import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.support.compare import CONFIGURATIONS

if not os.environ.get("PRIMFORGE_CACHE_DIR"):
    os.environ["PRIMFORGE_CACHE_DIR"] = tempfile.mkdtemp(prefix="primforge-tests-")
    atexit.register(shutil.rmtree, os.environ["PRIMFORGE_CACHE_DIR"], ignore_errors=True)

# An example that compiles a kernel takes a thousand times as long as one that does not.
settings.register_profile(
    "primforge",
    deadline=None,
    derandomize=True,
    database=None,
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "unshrunk", settings.get_profile("primforge"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("primforge")


@pytest.fixture(params=CONFIGURATIONS, ids=str)
def configuration(request):
    """Run a test on each instruction set, and once more on the general schedules."""
    with request.param.selected():
        yield request.param
