"""Host memory that outlasts a call, because the first touch of a page is slow.

Without this, a language model spent a third of its time on the page faults of its logits.
"""

from __future__ import annotations

from collections import deque

from primforge.api.memory import Array, address_of, allocate, borrow

_SMALLEST_RECYCLED = 1 << 20
_MOST_SPARES = 4


class _Lease:
    """Every view of a result keeps this alive, and the last to go gives the block back."""

    __slots__ = ("block", "spares")

    def __init__(self, block: Array, spares: deque[Array]) -> None:
        self.block, self.spares = block, spares

    def __del__(self) -> None:
        self.spares.append(self.block)


class Pools:
    def __init__(self) -> None:
        self._results: deque[Array] = deque(maxlen=_MOST_SPARES)
        self._arenas: list[Array] = []

    def take_arena(self, nbytes: int) -> Array:
        """There are as many as calls have ever run at once."""
        try:
            arena = self._arenas.pop()
        except IndexError:
            return allocate(nbytes)
        return arena if arena.size >= nbytes else allocate(nbytes)

    def return_arena(self, arena: Array) -> None:
        self._arenas.append(arena)

    def result(self, nbytes: int) -> Array:
        if nbytes < _SMALLEST_RECYCLED:
            return allocate(nbytes)
        block = self._spare_result(nbytes)
        return borrow(address_of(block), nbytes, _Lease(block, self._results), writeable=True)

    def _spare_result(self, nbytes: int) -> Array:
        for _ in range(len(self._results)):
            try:
                block = self._results.popleft()
            except IndexError:  # Another thread has taken it.
                break
            if nbytes <= block.size <= 2 * nbytes:
                return block
            self._results.append(block)
        return allocate(nbytes)
