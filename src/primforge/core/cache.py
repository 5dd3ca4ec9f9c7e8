"""A bounded mapping whose hits cost no more than a dictionary's."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Keeps what was used lately, in two generations: when the new one fills, the old is dropped.

    A true LRU would reorder on every hit, under a lock. Here a hit is `recent.get(key)`, and each
    step is one dictionary operation, so threads that race can only cause work to be repeated.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.recent: dict[Hashable, Value] = {}
        self._older: dict[Hashable, Value] = {}

    def __len__(self) -> int:
        return len(self.recent) + len(self._older)

    def get(self, key: Hashable) -> Value | None:
        found = self.recent.get(key)
        if found is None and (found := self._older.pop(key, None)) is not None:
            self.put(key, found)
        return found

    def put(self, key: Hashable, value: Value) -> Value:
        if 2 * len(self.recent) >= self.capacity:
            self._older, self.recent = self.recent, {}
        self.recent[key] = value
        return value

    def clear(self) -> None:
        self._older, self.recent = {}, {}
