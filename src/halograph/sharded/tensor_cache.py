"""Results that are kept for as long as the tensors they came from stay the same."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.runtime import capture

T = TypeVar("T")

_MOST_PER_KEY = 3  # Enough for a mask of each split.


def note_shared(tensor: Tensor, array: object) -> None:
    """For as long as `array` lives, it can change `tensor` without torch's knowing."""
    storage: Any = tensor.untyped_storage()
    count, arrays = getattr(storage, "sharers", (0, []))
    storage.sharers = (count + 1, [*(a for a in arrays if a() is not None), weakref.ref(array)])


def _version(tensor: Tensor) -> object:
    """It equals an earlier one only if the numbers have stayed the same."""
    if tensor.layout != torch.strided:
        return tensor._version
    count, arrays = getattr(tensor.untyped_storage(), "sharers", (0, []))
    return object() if any(a() is not None for a in arrays) else (tensor._version, count)


class _Entry(NamedTuple):
    sources: list[weakref.ref[Tensor]]
    versions: list[object]
    value: Any

    def is_current(self) -> bool:
        sources = (source() for source in self.sources)
        return [None if source is None else _version(source) for source in sources] == self.versions


class TensorCache:
    """Keeps, for each key, the results for its latest few sources."""

    def __init__(self, *, alone: bool = False) -> None:
        """`alone`: no result needs other workers, so no look-up is collective."""
        self._alone = alone
        self._entries: dict[Hashable, dict[tuple[int, ...], _Entry]] = {}

    def get(self, key: Hashable, sources: Sequence[Tensor | None], make: Callable[[], T]) -> T:
        """Collective: `make()`, or what it gave for these same, unchanged and constant tensors."""
        given = [source for source in sources if source is not None]
        if any(source.requires_grad or source.is_inference() for source in given):
            return make()
        key = (key, bool(given))  # What no tensor can outdate is never crowded out either.
        held = self._entries.get(key, {}).items()
        entries = self._entries[key] = {ids: entry for ids, entry in held if entry.is_current()}
        del held  # Old results are freed before a new one is made.
        ids = tuple(map(id, sources))
        # One worker may have changed its rows alone, and `make` needs all of them.
        votes = given and not (self._alone or current_worker().group.in_lockstep)
        if group.all_reduce_any(ids not in entries) if votes else ids not in entries:
            entries.pop(ids, None)
            if len(entries) == _MOST_PER_KEY:
                del entries[next(iter(entries))]
            with torch.inference_mode(False):
                value = make()
            entries[ids] = _Entry([*map(weakref.ref, given)], [*map(_version, given)], value)
        return capture.keep(entries[ids].value)
