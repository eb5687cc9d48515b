"""Large CPU tensors from memory that has been used before.

The allocator hands each freed activation back to the system, and faulting it in again costs
more than computing it. Here memory returns to a pool when its tensor's storage dies, and so
never while autograd or a view still holds it. Device allocators have their own pools.
Under a `budget`, the pool's memory is that of files.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.runtime import budget

LEAST_BYTES = 2**20


class _Extent(NamedTuple):
    mapping: mmap.mmap
    start: int
    size: int
    on_disk: bool


_idle: list[_Extent] = []
_returned: list[_Extent] = []  # A tensor can die at any moment, even while `_idle` is being sorted.
_lock = Lock()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < LEAST_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    extent = _take(size)
    lease = np.frombuffer(extent.mapping, np.uint8, size, extent.start)
    weakref.finalize(lease, _returned.append, extent).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    # Not a view, which autograd would forbid a caller to change in place.
    return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(tuple(shape))


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def adopt(array: np.ndarray, device: torch.device) -> Tensor:
    """A long-lived array as a tensor. Under a budget, one that can go to disk."""
    tensor = torch.from_numpy(array)
    return empty_like(tensor).copy_(tensor) if budget.active() else tensor.to(device)


def idle_bytes() -> int:
    with _lock:
        return sum(extent.size for extent in _collect())


def release() -> None:
    """Give the idle memory back to the system."""
    # A dying shard calls this, which may be in the middle of `_take`.
    if _lock.acquire(blocking=False):
        try:
            for mapping, start, size, _ in _collect():
                mapping.madvise(mmap.MADV_DONTNEED, start, size)  # Its rest may still be in use.
            _idle.clear()
        finally:
            _lock.release()


def _take(size: int) -> _Extent:
    """Part of the smallest idle extent that is large enough, or else a new mapping."""
    size += -size % mmap.PAGESIZE
    on_disk = budget.active()
    with _lock:
        if fitting := [e for e in _collect() if e.size >= size and e.on_disk == on_disk]:
            _idle.remove(best := min(fitting, key=lambda extent: extent.size))
            # Small buffers gather at the far end, where they keep no larger gaps apart.
            rest, from_end = best.size - size, size * 4 < len(best.mapping)
            if rest:
                _idle.append(best._replace(start=best.start + (0 if from_end else size), size=rest))
            return best._replace(start=best.start + (rest if from_end else 0), size=size)
        # The new mapping can serve whatever the smaller ones served.
        _idle[:] = [extent for extent in _idle if extent.size < len(extent.mapping)]
    try:
        mapping = budget.map_file(size) if on_disk else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from error
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return _Extent(mapping, 0, size, on_disk)


def _collect() -> list[_Extent]:
    """The idle extents, with those returned since joined to their neighbours."""
    extents = [*_idle, *(_returned.pop() for _ in range(len(_returned)))]
    _idle.clear()
    for extent in sorted(extents, key=lambda extent: (id(extent.mapping), extent.start)):
        last = _idle[-1] if _idle else None
        if last and last.mapping is extent.mapping and last.start + last.size == extent.start:
            _idle[-1] = last._replace(size=last.size + extent.size)
        else:
            _idle.append(extent)
    return _idle
