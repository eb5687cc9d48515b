"""Moving rows between a host's pinned memory and a ring of slots on its card."""

from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.registry import Operation, Variant


class Moves(NamedTuple):
    """All are int64 [n]. Row `coming` takes `slot` from row `going`. -1 is no row."""

    slot: Tensor
    coming: Tensor
    going: Tensor


@Operation
def seat(
    rows: Tensor, present: Tensor, slots: Tensor, guests: Tensor, first: int, turn: Tensor
) -> Moves:
    """Give slots to those of `rows` [n] whose `present` slot [n] is -1. Only the maps change.

    `guests` are the rows in the ring of slots from `first` on, which has at least n. Row i goes to
    its place `turn` [1] + i. `rows` are distinct, but for -1, which is skipped.
    """
    at = (torch.arange(len(rows), device=rows.device) + turn) % len(guests)
    comes = (rows >= 0) & (present < 0)
    going = guests[at].where(comes, -1)
    slots[going[going >= 0]] = -1
    slots[rows[comes]], guests[at[comes]] = (first + at[comes]).int(), rows[comes]
    return Moves(first + at, rows.where(comes, -1), going)


def _rows_to_seat(sample: Sample) -> tuple[Tensor, Tensor, Tensor, Tensor, int, Tensor]:
    rows = torch.tensor([7, 0, 3, 5, -1], device=sample.device)
    slots = torch.tensor([0, 1, 5, 2, 3, -1, 6, -1], dtype=torch.int32, device=sample.device)
    guests = torch.tensor([3, 4, -1, 2, 6], device=sample.device)
    return rows, slots[rows], slots, guests, 2, rows.new_full((1,), 4)


seat.example(lambda rows, *_: (rows.device, rows.dtype, 1))(_rows_to_seat)


@Operation
def trade(card: Tensor, host: Tensor, moves: Moves) -> None:
    """Write the rows that go from `card` to `host`, and those that come in their place."""
    slot, coming, going = moves
    host[going[going >= 0].to(host.device)] = card[slot[going >= 0]].to(host.device)
    card[slot[coming >= 0]] = host[coming[coming >= 0].to(host.device)].to(card.device)


def _variant(card: Tensor, host: Tensor, moves: Moves) -> Variant:
    return card.device, card.dtype, card.size(1)


@trade.example(_variant)
def _rows_to_trade(sample: Sample) -> tuple[Tensor, Tensor, Moves]:
    return sample.rows(7), sample.rows(8), seat.reference(*_rows_to_seat(sample))
