"""A table's arrays in the order of their rows, a block at a time, through worker 0."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.embedding.array import Array
from halograph.embedding.storage import Storage, block_rows, reading
from halograph.sharded.exchange import Exchange


class Writable(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


def _blocks(storage: Storage, array: Array) -> Iterator[tuple[slice, Exchange, int]]:
    """For each block: this worker's rows of it, their way to worker 0, and its size."""
    workers = group.num_workers()
    step = max(1, block_rows(array) // workers)
    for first in range(0, -(-storage.total // workers), step):
        count = min(step * workers, storage.total - first * workers)
        counts = [len(range(worker, count, workers)) for worker in range(workers)]
        own, nothing = counts[group.rank()], [0] * workers
        to_first = Exchange([own, *nothing[1:]], nothing if group.rank() else counts)
        yield reading(array, slice(first, first + own)), to_first, count
        storage.settle()


def _by_owner(count: int) -> Tensor:
    workers = group.num_workers()
    return torch.cat([torch.arange(min(w, count), count, workers) for w in range(workers)])


def read_out(storage: Storage, array: Array) -> Iterator[Tensor]:
    """Collective. Only worker 0's blocks have rows."""
    for own, to_first, count in _blocks(storage, array):
        rows = array[own].cpu()
        if group.num_workers() > 1:
            rows = to_first(rows)
            if group.rank() == 0:
                rows = torch.empty_like(rows).index_copy_(0, _by_owner(count), rows)
        yield rows


def read_npy(storage: Storage, array: Array, path: Path) -> None:
    """Collective: fill `array` from what `write_npy` wrote. Worker 0 alone reads."""
    with path.open("rb") if group.rank() == 0 else nullcontext() as file:
        if file is not None:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
        for own, to_first, count in _blocks(storage, array):
            rows = torch.empty(
                0 if file is None else count, array.width, dtype=array.dtype, device="cpu"
            )
            if file is not None:
                file.readinto(rows.numpy().data)
            if group.num_workers() > 1:
                rows = to_first.transposed(rows if file is None else rows[_by_owner(count)])
            array[own] = rows


def write_npy(
    storage: Storage, array: Array, opening: Callable[[], AbstractContextManager[Writable]]
) -> None:
    """Collective. Worker 0 alone calls `opening` for the file."""

    def write(blocks: Iterator[Tensor]) -> None:
        kind = torch.empty(0, dtype=array.dtype, device="cpu").numpy().dtype
        shape = (storage.total, array.width)
        with opening() as file:
            header = {"descr": kind.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for rows in blocks:
                file.write(rows.numpy().data)

    group.write_on_first_worker(read_out(storage, array), write)
