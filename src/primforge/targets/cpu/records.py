"""The memory that Python and the generated runner share, as 64-bit words."""

from enum import IntEnum


class Header(IntEnum):
    """The start of a program. Its versions follow."""

    STEPS = 0
    """How many run, counting each turn of a loop."""
    THREADS = 1
    """The most that any step can use."""
    RELEASES_GIL = 2
    ARGUMENT_BYTES = 3
    """Room for one step's. Scratch follows, unless the caller has brought it."""
    SHARED_BYTES = 4
    """Of scratch: the temporaries, which each thread's own part follows."""
    SCRATCHPAD = 5
    """Which of the call's arrays is its scratch, or `SCRATCH`."""
    WORDS = 6


class Version(IntEnum):
    """All the steps, which follow, as they are cut for a team. The smallest team's come first."""

    MOST_THREADS = 0
    LENGTH = 1
    """In words, these included."""
    THREAD_BYTES = 2
    WORDS = 3


class Step(IntEnum):
    """One launch. Its arguments follow, then (argument, buffer, pace) for each to relocate."""

    KERNEL = 0
    TASKS = 1
    THREADS = 2
    TASK_NANOSECONDS = 3
    LONGEST_RUN = 4
    """How many tasks may run between two looks for a signal."""
    ARGUMENTS = 5
    RELOCATIONS = 6
    TURNS = 7
    """If it is the last of a loop, how often that runs; otherwise 0."""
    BACK = 8
    """How many words before it the loop starts."""
    WORDS = 9


SCRATCH = -1
"""In a relocation, the buffer that is the call's scratch. The call's own arrays count from 0."""


class Watch(IntEnum):
    """What lies just before a call's arguments, so that a kernel can find it."""

    POLL = 0
    """`poll(watch)` gives 1 to go on, and 0 once the call is interrupted."""
    WATCHER = 1
    """The identifier of the thread that may look for signals; 0 if none may."""
    PYTHON_STATE = 2
    INTERRUPTED = 3
    POOL = 4
    FORKS = 5
    """The pool's count, when the call began."""
    WORDS = 8


class Pool(IntEnum):
    """The process's team of threads. A `Member` for each follows; the caller's is the first."""

    LIMIT = 0
    TAKEN = 1
    STARTED = 2
    SPARE_SCRATCH = 3
    """The last call's scratch, whose first word is its size. Fresh pages are slow to touch."""
    MEMORY_ERROR = 4
    MEMORY_MESSAGE = 5
    WORKER = 6
    POLL = 7
    MAIN_THREAD = 8
    """Python runs signal handlers on no other."""
    FORKS = 9
    """How many lie between this process and the first."""
    FORK_ERROR = 10
    FORK_MESSAGE = 11
    WORDS = 16


class Member(IntEnum):
    """One thread. Its job, its share of the tasks and its sleep lie on cache lines of their own."""

    STATE = 0
    KERNEL = 1
    ARGUMENTS = 2
    SCRATCH = 3
    THREADS = 4
    RUN = 5
    NUMBER = 6
    NEXT_TASK = 16
    STOP_TASK = 17
    ASLEEP = 32
    """Whoever clears this owes the thread its waking. It seldom changes, so reading it is quick."""
    ALARM = 33
    """A lock that the thread sleeps on."""
    WORDS = 48


class State(IntEnum):
    IDLE = 0
    ASSIGNED = 1
    RUNNING = 2
