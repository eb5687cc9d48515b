"""Host memory that has been used before.

The allocator hands each freed activation back to the system, and faulting it in again costs
more than computing it. Here memory returns to a pool when its array dies, and so never while
autograd or a view still holds it. Under a budget, the pool's memory is that of files.
"""

import mmap
import weakref
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

import numpy as np

from halograph.runtime.budget import Budget


class _Extent(NamedTuple):
    mapping: mmap.mmap
    start: int
    size: int
    on_disk: bool


class BufferPool:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._lock = budget, Lock()
        self._idle: list[_Extent] = []
        self._returned: list[_Extent] = []  # An array can die even while `_idle` is being sorted.

    def lease(self, size: int) -> np.ndarray:
        """`size` bytes, until the array dies."""
        extent = self._take(size + -size % mmap.PAGESIZE)
        array = np.frombuffer(extent.mapping, np.uint8, size, extent.start)
        weakref.finalize(array, self._returned.append, extent).atexit = False
        return array

    def idle_bytes(self) -> int:
        with self._lock:
            return sum(extent.size for extent in self._collect())

    def release(self) -> None:
        """Give the idle memory back to the system."""
        # A dying shard calls this, which may be in the middle of `_take`.
        if self._lock.acquire(blocking=False):
            try:
                for mapping, start, size, _ in self._collect():
                    mapping.madvise(mmap.MADV_DONTNEED, start, size)  # Its rest may be in use.
                self._idle.clear()
            finally:
                self._lock.release()

    def _take(self, size: int) -> _Extent:
        """Part of the smallest idle extent that is large enough, or else a new mapping."""
        on_disk, idle = self._budget.is_active, self._idle
        with self._lock:
            if fitting := [e for e in self._collect() if e.size >= size and e.on_disk == on_disk]:
                idle.remove(best := min(fitting, key=lambda extent: extent.size))
                # Small buffers gather at the far end, where they keep no larger gaps apart.
                rest, from_end = best.size - size, size * 4 < len(best.mapping)
                if rest:
                    start = best.start + (0 if from_end else size)
                    idle.append(best._replace(start=start, size=rest))
                return best._replace(start=best.start + (rest if from_end else 0), size=size)
            # The new mapping can serve whatever the smaller ones served.
            idle[:] = [extent for extent in idle if extent.size < len(extent.mapping)]
        try:
            if on_disk:
                mapping = self._budget.map_file(size)
            else:
                mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from error
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return _Extent(mapping, 0, size, on_disk)

    def _collect(self) -> list[_Extent]:
        """The idle extents, with those returned since joined to their neighbours."""
        idle, returned = self._idle, self._returned
        extents = [*idle, *(returned.pop() for _ in range(len(returned)))]
        idle.clear()
        for extent in sorted(extents, key=lambda extent: (id(extent.mapping), extent.start)):
            last = idle[-1] if idle else None
            if last and last.mapping is extent.mapping and last.start + last.size == extent.start:
                idle[-1] = last._replace(size=last.size + extent.size)
            else:
                idle.append(extent)
        return idle
