"""Keeping the layouts that a script derives again in every epoch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 32
_MOST_ROWS = 8  # As a multiple of the largest entry's.


@dataclass(eq=False)
class Entry:
    key: Hashable
    value: Any
    size: int  # Its rows on all workers.


class Recent:
    """Those of one graph that were used last. Only whole sizes count, so all workers keep the same.

    Several values may have one key, and the caller tells them apart by their content.
    """

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def under(self, key: Hashable) -> list[Entry]:
        """The latest first."""
        return [entry for entry in self._entries if entry.key == key]

    def keep(self, entry: Entry) -> Any:
        """The value of a new or a known entry, which becomes the latest."""
        entries = [entry, *(other for other in self._entries if other is not entry)]
        sizes = [each.size for each in entries]
        while len(sizes) > _MOST_ENTRIES or sum(sizes) > _MOST_ROWS * max(sizes):
            sizes.pop()
        self._entries = entries[: len(sizes)]
        return entry.value

    def clear(self) -> None:
        self._entries = []

    def get(self, key: Hashable, size: int, make: Callable[[], T]) -> T:
        """`make()`, or what it gave for this key."""
        known = self.under(key)
        return self.keep(known[0] if known else Entry(key, make(), size))
