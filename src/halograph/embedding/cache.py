"""Which rows of a table are on the card, when not all fit, and fetching the others ahead.

A row has one home, which holds its optimizer state too. Nothing here reads back, or changes a
result.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from halograph.base.indices import INT32_LIMIT
from halograph.cluster.worker import current_worker
from halograph.embedding.array import Array
from halograph.embedding.unique import NO_ID
from halograph.homes.pieces import slices
from halograph.kernels.ops.gather import Tiered, gather, scatter
from halograph.runtime import capture


class Cache:
    """The `size` rows of `arrays` that were looked up most are hot. At first those are the first.

    Rows change places after look-up 1, 2, 4, 8 and so on. They do so in place, between a captured
    step's replays too.
    """

    def __init__(self, rows: int, size: int, arrays: Iterable[Array]) -> None:
        self.size, self._arrays = size, arrays
        self.slots = torch.arange(rows, dtype=torch.int32, device=current_worker().device)
        self.slots[size:] = -1
        self._counts = self.slots.new_zeros(rows + 1)  # The last is for padding.
        self._look_ups = 0
        self._prefetched: Prefetched | None = None

    def look_up(self, weight: Array, rows: Tensor) -> Tensor:
        """[rows, width]"""
        prefetched, self._prefetched = self._prefetched, None
        if prefetched is None or capture.is_capturing():
            values = gather(weight.tiers, rows)
        else:
            values = prefetched.gather(weight.tiers, rows)
        self._counts[rows] += 1
        capture.each_step(partial(self._note_look_up, len(rows)))
        return values

    def prefetch(self, weight: Array, rows: Tensor) -> None:
        if len(rows):
            self.forget_prefetched()
            self._prefetched = Prefetched(weight.tiers, rows.where(self.slots[rows] < 0, NO_ID))

    def note_change(self, rows: Tensor) -> None:
        """Before they are written."""
        if self._prefetched is not None:
            self._prefetched.drop(rows)

    def forget_prefetched(self) -> None:
        if self._prefetched is not None:
            self._prefetched.wait()
            self._prefetched = None

    def _note_look_up(self, count: int) -> None:
        self.forget_prefetched()  # A replay would not say which rows it changes.
        self._look_ups += 1
        if self._look_ups.bit_count() == 1:
            # Rows pass through the card's free memory, hence no more than half of the hot ones.
            self._swap(min(self._look_ups * count, -(-self.size // 2), len(self.slots) - self.size))

    def _swap(self, most: int) -> None:
        """The hottest rows in host memory, with any colder ones on the card."""
        slots, counts, arrays = self.slots, self._counts[:-1], list(self._arrays)
        gains, coming = counts.masked_fill(slots >= 0, -1).topk(most)
        losses, going = counts.masked_fill(slots < 0, INT32_LIMIT).topk(most, largest=False)
        for part in slices(most, sum(array.row_bytes for array in arrays)):
            pays, slot = gains[part] > losses[part], slots[going[part]]
            rows = torch.stack([coming[part], going[part]]).where(pays, NO_ID).flatten()
            moving = [gather(array.tiers, rows) for array in arrays]
            slots[coming[part]], slots[going[part]] = slot.where(pays, -1), slot.where(~pays, -1)
            for array, values in zip(arrays, moving, strict=True):
                scatter(array.tiers, rows, values)


class Prefetched:
    """Copies of some `rows`, which the copying stream fetches beside the step's kernels."""

    def __init__(self, weight: Tiered, rows: Tensor) -> None:
        self._rows = rows.sort().values
        # The last is for the rows that are not here.
        self._is_fresh = torch.arange(len(rows) + 1, device=rows.device) < len(rows)
        current, copying = torch.cuda.current_stream(), current_worker().copy_stream()
        copying.wait_stream(current)
        with torch.cuda.stream(copying):
            self._values = gather(weight, self._rows)
        self._values.record_stream(current)
        for read in (self._rows, weight.slots, weight.card):
            if read is not None:
                read.record_stream(copying)
        self._arrival = torch.cuda.Event()
        self._arrival.record(copying)

    def gather(self, weight: Tiered, rows: Tensor) -> Tensor:
        """weight[rows], of which only those without a fresh copy are read now."""
        self.wait()
        places = self._places(rows)
        is_here = self._is_fresh[places]
        copies = gather(Tiered(self._values), places.where(is_here, NO_ID))
        return copies.where(is_here[:, None], gather(weight, rows.masked_fill(is_here, NO_ID)))

    def drop(self, rows: Tensor) -> None:
        self.wait()
        self._is_fresh.index_fill_(0, self._places(rows), False)

    def wait(self) -> None:
        """The card waits, and not the host."""
        torch.cuda.current_stream().wait_event(self._arrival)

    def _places(self, rows: Tensor) -> Tensor:
        places = torch.searchsorted(self._rows[:-1], rows)
        return places.where(self._rows[places] == rows, len(self._rows))
