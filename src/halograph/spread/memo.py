"""Remembering what all workers made together from a tensor, until any of them changes it."""

from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from halograph.cluster import group

T = TypeVar("T")

_MOST_VIEWS = 8  # Of one tensor, which a loop may cut into ever new slices.


class Memo(Generic[T]):
    """It knows a tensor by its memory, since `edge_index[0]` is a new view each time.

    Whether torch makes a view or a copy may depend on a worker's own sizes. So results are
    numbered, and one is used again only if all workers find the same.
    """

    def __init__(self) -> None:
        self._of_bases = WeakTensorKeyDictionary()
        self._count = 0

    def get(self, source: Tensor, make: Callable[[], T], *, alone: bool = False) -> T:
        """Collective, unless `make` works `alone`. Its result must not hold `source`."""
        views: dict[Hashable, _Entry] = {}
        view, version = None, 0
        if not source.is_inference():  # Those do not count their changes.
            base, version = source if source._base is None else source._base, source._version
            views = self._of_bases.setdefault(base, views)
            if source.layout == torch.strided:
                view = (source.storage_offset(), source.shape, source.stride(), alone)
        entry = views.get(view)
        number = entry.number if entry and entry.version == version else -1
        if not alone and group.num_workers() > 1 and (group.all_gather([number]) != number).any():
            number = -1
        if number < 0:
            views.pop(view, None)
            if len(views) == _MOST_VIEWS:
                del views[next(iter(views))]
            self._count += not alone
            with torch.inference_mode(False):
                views[view] = _Entry(self._count, version, make())
        return views[view].value  # type: ignore[return-value]


class _Entry(NamedTuple):
    number: int
    version: int
    value: object
