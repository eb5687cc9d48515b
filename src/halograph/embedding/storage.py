"""Where one worker keeps its rows of a table: host memory, its device, or files."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.kernels.cpu.gather import gather
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime
from halograph.runtime.host_memory import free_host_bytes

CACHED_ROWS = 4096  # Of files, mapped at a time. The system may map 64 KB around each.
BLOCK_BYTES = 2**26  # Of rows that are streamed in order.


class Storage:
    """Makes arrays [own rows, width], and walks them so that few pages of files are mapped."""

    def __init__(self, place: str | os.PathLike[str], total: int, dtype: torch.dtype) -> None:
        self.place, self.total, self.dtype = place, total, dtype
        self.own = range(group.rank(), total, group.num_workers())  # As `owners` explains.
        self.device = group.device() if place == "device" else torch.device("cpu")
        self._folder = None if place in ("host", "device") else _as_folder(place)
        self._maps: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    def new(self, width: int, value: float | None = 0.0) -> Tensor:
        """Filled with `value`, if any."""
        shape, size = (len(self.own), width), len(self.own) * width * self.dtype.itemsize
        budget = current_runtime().budget
        if self._folder is None or size == 0:
            in_memory = self.device.type == "cpu" and not budget.is_active
            if in_memory and size > free_host_bytes():
                raise HalographError(
                    f"A table needs {size:,} more bytes of this worker, but the machine has "
                    f"{free_host_bytes():,.0f} free. Give it a folder as its storage."
                )
            array = buffers.empty(shape, self.dtype, self.device)
            return array if value is None else array.fill_(value)
        mapping = budget.map_file(size, self._folder)
        mapping.madvise(mmap.MADV_RANDOM)  # Or one changed row would be written back with 2 MB.
        array = torch.frombuffer(mapping, dtype=self.dtype).view(shape)
        self._maps[array.data_ptr()] = mapping
        for block in self.blocks(array) if value else ():  # A new file reads as zeros.
            array[block] = value  # type: ignore[assignment]
        return array

    def pieces(self, count: int) -> Iterator[slice]:
        """Of `count` rows that lie anywhere."""
        step = max(count, 1) if self._folder is None else CACHED_ROWS
        for first in range(0, count, step):
            yield slice(first, first + step)
            self.settle()

    def blocks(self, array: Tensor) -> Iterator[slice]:
        """Of all its rows, in order."""
        step = block_rows(array)
        for first in range(0, len(array), step):
            yield self.reading(array, slice(first, min(first + step, len(array))))
            self.settle()

    def reading(self, array: Tensor, rows: slice) -> slice:
        """Have the disk start on these rows, in large reads."""
        if (mapping := self._maps.get(array.data_ptr())) is not None:
            first, stop = (row * array[:1].nbytes for row in (rows.start, rows.stop))
            # The system cuts a long request short.
            for start in range(first - first % mmap.PAGESIZE, min(stop, len(mapping)), 2**17):
                mapping.madvise(mmap.MADV_WILLNEED, start, 2**17)
        return rows

    def settle(self) -> None:
        for mapping in self._maps.values():
            mapping.madvise(mmap.MADV_DONTNEED)

    def gather(self, array: Tensor, rows: np.ndarray) -> Tensor:
        """array[rows], pinned if it is bound for a GPU."""
        out, index = self.buffer(len(rows), array.size(1)), torch.from_numpy(rows).to(self.device)
        for piece in self.pieces(len(rows)):
            if array.is_cpu and torch.get_num_threads() == 1:  # Serial, but it prefetches.
                gather(array.numpy(), rows[piece], out[piece].numpy())
            else:
                torch.index_select(array, 0, index[piece], out=out[piece])
        return out

    def buffer(self, rows: int, width: int) -> Tensor:
        if self.device.type == "cpu" and group.device().type != "cpu":
            return torch.empty((rows, width), dtype=self.dtype, device="cpu", pin_memory=True)
        return buffers.empty((rows, width), self.dtype, self.device)


def block_rows(array: Tensor) -> int:
    return max(1, BLOCK_BYTES // (array.size(1) * array.element_size()))


def _as_folder(place: object) -> Path:
    """A bare word must be a folder already, so that a misspelt "host" makes none."""
    if isinstance(place, str | os.PathLike):
        folder = Path(place).expanduser()
        with suppress(OSError):
            if not isinstance(place, str) or os.sep in place:
                folder.mkdir(parents=True, exist_ok=True)
            if place != "" and folder.is_dir() and os.access(folder, os.W_OK):
                return folder
    raise HalographError(
        f"A table's storage is 'host', 'device' or a folder that can be written to, as in "
        f"'./tables', not {place!r}."
    )
