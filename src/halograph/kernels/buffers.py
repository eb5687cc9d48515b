"""Large CPU tensors from memory that has been used before.

The allocator hands each freed activation back to the system, and faulting it in again costs
more than computing it. Here a mapping returns to a pool when its tensor's storage dies, and so
never while autograd or a view still holds it. Device allocators have their own pools.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from threading import RLock

import numpy as np
import torch
from torch import Tensor

_LEAST_BYTES = 2**20
_MOST_WASTE = 4  # A request may take an idle mapping up to this many times its size.

_idle: list[mmap.mmap] = []
_lock = RLock()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LEAST_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    mapping = _take(size)
    lease = np.frombuffer(mapping, np.uint8, size)
    weakref.finalize(lease, _idle.append, mapping).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    # Not a view, which autograd would forbid a caller to change in place.
    return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(tuple(shape))


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def idle_bytes() -> int:
    return sum(map(len, _idle))


def release() -> None:
    """Give the idle memory back to the system."""
    with _lock:
        _idle.clear()


def _take(size: int) -> mmap.mmap:
    with _lock:
        fitting = [mapping for mapping in _idle if size <= len(mapping) <= size * _MOST_WASTE]
        if fitting:
            _idle.remove(best := min(fitting, key=len))
            return best
        # The new mapping can serve whatever the slightly smaller ones served.
        _idle[:] = [m for m in _idle if not size / _MOST_WASTE <= len(m) < size]
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes") from error
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
