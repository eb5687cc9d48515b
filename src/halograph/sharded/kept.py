"""Results that are kept for as long as the tensors they came from stay the same."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from halograph.cluster import group

T = TypeVar("T")


class _Entry(NamedTuple):
    sources: list[weakref.ref[Tensor]]
    versions: list[int]
    value: Any


class Kept:
    """Keeps one result per key: that of the latest sources."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, sources: Sequence[Tensor | None], make: Callable[[], T]) -> T:
        """Collective: `make()`, or what it gave for these same, unchanged and constant tensors."""
        given = [source for source in sources if source is not None]
        if any(source.requires_grad or source.is_inference() for source in given):
            return make()
        key = (key, *(source is None for source in sources))
        versions = [source._version for source in given]
        entry = self._entries.get(key)
        stale = (
            entry is None
            or entry.versions != versions
            or any(old() is not new for old, new in zip(entry.sources, given, strict=True))
        )
        # One worker may have changed its rows alone, and `make` needs all of them.
        if group.anywhere(stale) if given else stale:
            del entry
            self._entries.pop(key, None)  # Frees the old result before the new one is made.
            with torch.inference_mode(False):
                value = make()
            self._entries[key] = _Entry([weakref.ref(s) for s in given], versions, value)
        return self._entries[key].value
