"""Which rows of a table are on the card, when not all fit.

A row has one home, which holds its optimizer state too. Nothing here reads back, or changes a
result, and all of it can be captured.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from halograph.base.indices import INT32_LIMIT
from halograph.cluster import group
from halograph.embedding.array import Array
from halograph.embedding.unique import NO_ID
from halograph.homes.pieces import slices
from halograph.kernels.ops.gather import gather, scatter
from halograph.kernels.ops.guests import Moves, seat, trade
from halograph.runtime import capture

GUEST_SHARE = 1 / 8  # Of the slots.


class Cache:
    """The card has `size` slots for the rows of `arrays`. At first the first rows hold them.

    Most are for the hot rows, which were looked up most. Those are chosen anew at look-up 1, 2, 4,
    8 and so on, in place, between a captured step's replays too. The others are a ring for guests:
    rows that a step is about to change. A second stream brings them, and takes earlier guests
    back, beside the step's forward and backward passes.
    """

    def __init__(self, rows: int, size: int, arrays: Iterable[Array]) -> None:
        self.size, self._arrays, device = size, arrays, group.device()
        self.slots = torch.arange(rows, dtype=torch.int32, device=device)
        self.slots[size:] = -1
        self._hot = size - int(size * GUEST_SHARE)
        # In both, the last is for padding.
        self._counts = self.slots.new_zeros(rows + 1)
        self._guests = torch.arange(self._hot, size + 1, device=device)
        self._look_ups = self._turn = 0
        self._stream, self._is_moving = torch.cuda.Stream(device, priority=-1), False

    def look_up(self, weight: Array, rows: Tensor, learns: bool) -> Tensor:
        """[rows, width]. If a step `learns` from them, they must be distinct."""
        self._counts[rows] += 1
        capture.each_step(partial(self._note_look_up, len(rows)))
        self.wait()
        if learns:
            self.bring(rows, first=weight)
        return gather(weight.tiers, rows)

    def bring(self, rows: Tensor, first: Array | None = None) -> None:
        """Start to make guests of these distinct rows. Only `first` may be used before `wait`."""
        guests = self._guests[:-1]
        # The ring must hold a look-up's rows, and those fetched ahead for it and for the next.
        if not len(rows := rows[: -(-len(guests) // 3)]):
            return
        turn = capture.numbers(lambda: [self._turn], torch.int64, rows.device)
        capture.each_step(partial(self._advance, len(rows)))
        moves = seat(rows, self.slots[rows], self.slots, guests, self._hot, turn)
        if first is not None:
            _move(first, moves)
        if others := [array for array in self._arrays if array is not first]:
            self._stream.wait_stream(torch.cuda.current_stream(rows.device))
            self._is_moving = True
            with torch.cuda.stream(self._stream):
                for array in others:
                    _move(array, moves)
            for used in (*moves, *(array.tiers.card for array in others)):
                used.record_stream(self._stream)

    def wait(self) -> None:
        """For the rows that are on their way. The card waits, and not the host."""
        if self._is_moving:
            torch.cuda.current_stream(self.slots.device).wait_stream(self._stream)
            self._is_moving = False

    def _advance(self, count: int) -> None:
        self._turn += count

    def _note_look_up(self, count: int) -> None:
        self.wait()  # A replay knows only of the rows that it has sent for itself.
        self._look_ups += 1
        if self._look_ups.bit_count() == 1:
            # Rows pass through the card's free memory, hence no more than half of the hot ones.
            self._swap(min(self._look_ups * count, -(-self._hot // 2), len(self.slots) - self._hot))

    def _swap(self, most: int) -> None:
        """The hottest of the other rows, with any colder ones among the hot."""
        slots, counts, arrays = self.slots, self._counts[:-1], list(self._arrays)
        is_hot = (slots >= 0) & (slots < self._hot)
        gains, coming = counts.masked_fill(is_hot, -1).topk(most)
        losses, going = counts.masked_fill(~is_hot, INT32_LIMIT).topk(most, largest=False)
        for part in slices(most, sum(array.row_bytes for array in arrays)):
            pays, pairs = gains[part] > losses[part], torch.stack([coming[part], going[part]])
            rows, before = pairs.where(pays, NO_ID).flatten(), slots[pairs]
            moving = [gather(array.tiers, rows) for array in arrays]
            slots[pairs] = after = before.flip(0).where(pays, before)
            self._guests[(after[1] - self._hot).clamp(min=-1)] = going[part]
            for array, values in zip(arrays, moving, strict=True):
                scatter(array.tiers, rows, values)


def _move(array: Array, moves: Moves) -> None:
    assert array.tiers.host is not None
    trade(array.tiers.card, array.tiers.host, moves)
