"""How many threads the CPU engine uses."""

from primforge.core import checks
from primforge.core.errors import InvalidArgument
from primforge.core.settings import MAX_THREADS
from primforge.targets.cpu import team


def set_num_threads(n: int) -> None:
    """The most threads that a call may use from now on, the calling one included."""
    count = checks.integer(n, "set_num_threads: n")
    if not 1 <= count <= MAX_THREADS:
        raise InvalidArgument(f"set_num_threads: n is {count}: it must be from 1 to {MAX_THREADS}.")
    team.set_thread_limit(count)


def get_num_threads() -> int:
    """The most threads that a call may use, the calling one included."""
    return team.thread_limit()
