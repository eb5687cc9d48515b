"""Where one worker keeps its rows of a table: on its card, in host memory, in both, or in files."""

import mmap
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.embedding.array import Array
from halograph.embedding.cache import Cache
from halograph.homes import choice
from halograph.homes.choice import Choice, Home, Room
from halograph.homes.pinned import pinned_empty
from halograph.kernels.ops.gather import Tiered
from halograph.runtime import buffers, capture
from halograph.runtime.budget import is_in_memory, temporary_folder
from halograph.runtime.context import current_runtime

CACHED_ROWS = 4096  # Of files, mapped at a time. The system may map 64 KB around each.
BLOCK_BYTES = 2**26  # Of rows that are streamed in order.

_ON_CARD, _ON_HOST = Choice(Home.CARD, 1.0), Choice(Home.HOST)
_MOST_COPIED = 1 / 8  # Of the room on the card. A copy of a larger table goes to the host.


class Storage:
    """Makes the `arrays` of one table, moves them together, and walks them so that few pages of
    files are mapped. With the place "auto" they are on the host until `make_room` finds better."""

    def __init__(self, place: str | os.PathLike[str], total: int, dtype: torch.dtype) -> None:
        self.place, self.total, self.dtype = place, total, dtype
        self.own = range(group.rank(), total, group.num_workers())  # As `owners` explains.
        self.arrays = weakref.WeakSet[Array]()
        self.cache: Cache | None = None
        self._card = group.device()
        self._folder = None if place in ("auto", "host", "device") else _as_folder(place)
        self._choice = _ON_CARD if place == "device" and self._card.type != "cpu" else _ON_HOST
        self._room = 0  # That the card had when the choice was made.

    @property
    def choice(self) -> Choice:
        return Choice(Home.FILES) if self._has_files() else self._choice

    @property
    def is_on_card(self) -> bool:
        """Whether the card's kernels reach all rows."""
        return self._choice.home is not Home.HOST

    def new(self, width: int, value: float | None = 0.0) -> Array:
        """Filled with `value`, if any. It is collective where there is a cache."""
        pinned = None if self.cache is None else self._pin([width])
        if self.cache is not None and pinned is None:
            self.evict(_ON_HOST)
        array = self._on_card(width, pinned) if self.is_on_card else self._on_host(width)
        self.arrays.add(array)
        if value is not None and array.mapping is None:
            array.tiers.card.fill_(value)
        if value and pinned:  # New pinned memory reads as zeros, and so does a new file.
            pinned[0].fill_(value)
        elif value and array.mapping is not None:
            for block in self.blocks(array):
                array[block].fill_(value)
        return array

    def for_copy(self, array: Array) -> "Storage":
        """For a copy of `array`, without asking the other workers. Copies mostly lie idle."""
        storage = Storage(self._folder or self.place, self.total, self.dtype)
        size = self.total // self.own.step * array.row_bytes
        is_on_our_card = self._choice.home is Home.CARD and self._card == storage._card
        if is_on_our_card and size <= _MOST_COPIED * self._room:
            storage._choice, storage._room = self._choice, self._room
        return storage

    def evict(self, chosen: Choice) -> None:
        """Collective: the first half of a move, which frees the card. `admit` is the second."""
        if chosen.home is self._choice.home and self.cache is None:
            return
        capture.forget_graphs()
        arrays = list(self.arrays)
        hosts = [array.tiers.host for array in arrays if array.tiers.host is not None] or None
        if self.cache is None and chosen.home is Home.CACHED:
            hosts = self._pin([array.width for array in arrays])
            chosen = _ON_HOST if hosts is None else chosen
        if hosts is None:
            targets = [self._on_host(a.width) if self.is_on_card else a for a in arrays]
        else:
            targets = [Array(Tiered(host)) for host in hosts]
        for array, target in zip(arrays, targets, strict=True):
            for block in self.blocks(array) if target is not array else ():
                target[block] = array[block]
            array.tiers, array.mapping = target.tiers, target.mapping
        self._choice, self.cache = chosen, None

    def admit(self) -> None:
        if not self.is_on_card:
            return
        if self._choice.home is Home.CACHED:
            self.cache = Cache(len(self.own), int(self._choice.share * len(self.own)), self.arrays)
        for array in self.arrays:
            rows, array.mapping = array.tiers.card, None
            if self.cache is None:
                array.tiers = Tiered(rows.to(self._card))
            else:
                array.tiers = Tiered(rows[: self.cache.size].to(self._card), rows, self.cache.slots)

    def pieces(self, count: int) -> Iterator[slice]:
        """Of `count` rows that lie anywhere."""
        step = CACHED_ROWS if self._has_files() else max(count, 1)
        for first in range(0, count, step):
            yield slice(first, first + step)
            self.settle()

    def blocks(self, array: Array, step: int | None = None) -> Iterator[slice]:
        """Of all its rows, in order."""
        step = step or block_rows(array)
        for first in range(0, len(array), step):
            yield reading(array, slice(first, min(first + step, len(array))))
            self.settle()

    def settle(self) -> None:
        for array in self.arrays:
            if array.mapping is not None:
                array.mapping.madvise(mmap.MADV_DONTNEED)

    def _has_files(self) -> bool:
        return any(array.mapping is not None for array in self.arrays)

    def _on_card(self, width: int, pinned: list[Tensor] | None) -> Array:
        if self.cache is None or pinned is None:
            return Array(Tiered(buffers.empty((len(self.own), width), self.dtype, self._card)))
        card = buffers.empty((self.cache.size, width), self.dtype, self._card)
        return Array(Tiered(card, pinned[0], self.cache.slots))

    def _pin(self, widths: Sequence[int]) -> list[Tensor] | None:
        """Collective: zeros, or None if any worker is refused."""
        made = [pinned_empty((len(self.own), width), self.dtype) for width in widths]
        pinned = [tensor for tensor in made if tensor is not None]
        return None if group.all_reduce_any(len(pinned) < len(made)) else pinned

    def _on_host(self, width: int) -> Array:
        shape, size = (len(self.own), width), len(self.own) * width * self.dtype.itemsize
        budget = current_runtime().budget
        fits = self._folder is None and (budget.is_active or size <= choice.free_on_host())
        if fits or size == 0:
            return Array(Tiered(buffers.empty(shape, self.dtype, torch.device("cpu"))))
        if self._folder is None:
            self._announce_files(size)
        mapping = budget.map_file(size, self._folder)
        mapping.madvise(mmap.MADV_RANDOM)  # Or one changed row would be written back with 2 MB.
        return Array(Tiered(torch.frombuffer(mapping, dtype=self.dtype).view(shape)), mapping)

    def _announce_files(self, size: int) -> None:
        """For `size` bytes that memory cannot hold, or refuse them if files would not help."""
        folder = Path(temporary_folder())
        if self.place != "auto" or not os.access(folder, os.W_OK) or is_in_memory(folder):
            raise HalographError(
                f"A table needs {size:,} more bytes of this worker, but the machine has "
                f"{choice.free_on_host():,.0f} free. Give it a folder on a disk as its storage."
            )
        warnings.warn(
            f"A table does not fit in memory, so it goes to files in {folder}, where its steps "
            "are slower. To choose the disk, give it a folder as its storage.",
            stacklevel=1,
        )


def make_room(wanted: dict[Storage, int]) -> None:
    """Collective: choose one home for those with the place "auto", each of which is to get arrays
    of so many more columns. All then have the same share of their rows on the card."""
    wanted = {storage: width for storage, width in wanted.items() if storage.place == "auto"}
    if group.device().type == "cpu" or not any(wanted.values()):
        return
    (card, host, _), size, rows = choice.free_room(), 0, 0
    for storage, width in wanted.items():
        row_bytes = sum(array.row_bytes for array in storage.arrays)
        size += len(storage.own) * (row_bytes + width * storage.dtype.itemsize)
        rows += len(storage.own)
        card += int(storage._choice.share * len(storage.own) * row_bytes)
        if storage.cache is not None:
            card += 2 * len(storage.own) * choice.SLOT_BYTES
            host += len(storage.own) * row_bytes
    needs, rooms = group.all_gather([size, rows, card, host]).astype(int).reshape(2, 2, -1)
    (size, rows), room = needs.max(1).tolist(), Room(*rooms.min(1).tolist())
    chosen = choice.choose(size, 2 * rows, room)  # A cached row has a count, beside its slot.
    for storage in wanted:
        storage.evict(_ON_HOST if chosen.home is Home.FILES else chosen)
        storage._room = room.card
    for storage in wanted:
        storage.admit()


def block_rows(array: Array) -> int:
    return max(1, BLOCK_BYTES // array.row_bytes)


def reading(array: Array, rows: slice) -> slice:
    """Have the disk start on these rows, in large reads."""
    if (mapping := array.mapping) is not None:
        first, stop = (row * array.row_bytes for row in (rows.start, rows.stop))
        # The system cuts a long request short.
        for start in range(first - first % mmap.PAGESIZE, min(stop, len(mapping)), 2**17):
            mapping.madvise(mmap.MADV_WILLNEED, start, 2**17)
    return rows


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
        f"A table's storage is 'auto', 'host', 'device' or a folder that can be written to, as in "
        f"'./tables', not {place!r}."
    )
