"""Rows that pass through a card a chunk at a time, with the copies behind the computing."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.base.sizes import describe_bytes
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes.pinned import pinned_empty
from halograph.kernels.ops.gather import Tiered, gather, scatter

Item = TypeVar("Item")
Store = Callable[[], None]


class PinnedPool:
    """Pinning takes longer than a layer does, so a tensor's memory serves the next of its size."""

    def __init__(self) -> None:
        self._idle = defaultdict[int, list[Tensor]](list)

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        """No kernel may still be using it when it dies."""
        size = math.prod(shape) * dtype.itemsize
        idle = self._idle[size]
        block = idle.pop() if idle else pinned_empty((max(size, dtype.itemsize),), torch.uint8)
        if block is None:
            raise HalographError(
                f"Worker {group.rank()} could not pin {describe_bytes(size)} of host memory for a "
                "layer's rows. Use a narrower model, more machines, or the device 'cpu'."
            )
        lent = block.numpy().view()  # Only the tensor's memory holds this.
        weakref.finalize(lent, idle.append, block).atexit = False
        return torch.from_numpy(lent)[:size].view(dtype).view(shape)


def read_rows(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], on the device of `index`. `rows` are there too, or pinned."""
    if rows.device == index.device:
        return rows.index_select(0, index)
    return gather(_all_pinned(rows, index.device), index)


def write_rows(rows: Tensor, index: Tensor, new: Tensor) -> None:
    """rows[index] = new, likewise, for an `index` without repeats."""
    if rows.device == index.device:
        rows[index] = new
    else:
        scatter(_all_pinned(rows, index.device), index, new)


def add_rows(rows: Tensor, index: Tensor, more: Tensor) -> None:
    """rows[index] += more, likewise."""
    write_rows(rows, index, read_rows(rows, index).add_(more))


def _all_pinned(rows: Tensor, device: torch.device) -> Tiered:
    return Tiered(torch.empty((0, rows.size(1)), dtype=rows.dtype, device=device), rows)


def overlapped(loads: Iterator[Item], compute: Callable[[Item], Store]) -> None:
    """`compute(item)()` for each item. It returns once the card has finished.

    While a card computes one item, its copying stream stores the last and loads the next.
    """
    if group.device().type == "cpu":
        for each in loads:
            compute(each)()
        return
    computing, copying = torch.cuda.current_stream(), current_worker().copy_stream()

    # A tensor that both streams use is freed only after they have met again. With `record_stream`
    # instead, a host that runs ahead would hold the memory of many items.
    def meet() -> None:
        computing.wait_stream(copying)
        copying.wait_stream(computing)

    def store() -> None:
        """Nothing, before the first item."""

    try:
        meet()
        with torch.cuda.stream(copying):
            coming = next(loads, None)
        while coming is not None:
            meet()
            item, store_last = coming, store
            store = compute(item)  # Queued first, since a load may make the host wait.
            with torch.cuda.stream(copying):
                store_last()
                coming = next(loads, None)
        meet()
        with torch.cuda.stream(copying):
            store()
    finally:
        meet()
    computing.synchronize()
