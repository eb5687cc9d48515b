"""array[index], read and written, for an array whose rows lie on a card or in its host's memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.registry import Operation, Variant


class Tiered(NamedTuple):
    """An array [rows, ...] in pages of 2 ** `page_bits` rows. A Triton kernel takes it whole.

    Each page has one home, so none is stale: one that is on the card is never read in `host`.
    With `slots`, both tiers must start at a multiple of 16 bytes, as whole allocations do.
    """

    card: Tensor  # The hot pages. Without `host`, all rows in order.
    host: Tensor | None = None  # Pinned, with a place for every row.
    slots: Tensor | None = None  # [pages] int32: a place in `card`, or -1. None: one tier has all.
    page_bits: int = 0

    @property
    def shape(self) -> torch.Size:
        return (self.card if self.host is None else self.host).shape

    @property
    def width(self) -> int:
        return math.prod(self.card.shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.card.dtype

    @property
    def device(self) -> torch.device:
        return self.card.device


@Operation
def gather(array: Tiered, index: Tensor) -> Tensor:
    """[*index.shape, ...]. A negative index is padding, and gives zeros."""
    out = array.card.new_zeros((*index.shape, *array.shape[1:]))
    for tier, chosen, places in _by_tier(array, index):
        out[chosen] = tier[places].to(array.device)
    return out


@Operation
def scatter(array: Tiered, index: Tensor, rows: Tensor) -> None:
    """array[index] = rows, for an `index` without repeats. A negative one is skipped."""
    for tier, chosen, places in _by_tier(array, index):
        tier[places] = rows[chosen].to(tier.device)


def _by_tier(array: Tiered, index: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each tier, a mask of the indices that it serves, and their places in it."""
    index, is_real, bits = index.long(), index >= 0, array.page_bits
    if array.host is None or array.slots is None:
        tier = array.card if array.host is None else array.host
        yield tier, is_real, index[is_real].to(tier.device)
        return
    slot = array.slots[index.clamp(min=0) >> bits].long()
    is_hot, is_cold = is_real & (slot >= 0), is_real & (slot < 0)
    yield array.card, is_hot, ((slot << bits) + index % 2**bits)[is_hot]
    yield array.host, is_cold, index[is_cold].to(array.host.device)


def example_array(rows: Tensor, page_bits: int = 0) -> Tiered:
    """`rows` with every other page hot. Both tiers are on one device, as no kernel can tell."""
    page = torch.arange(len(rows), device=rows.device) >> page_bits
    is_hot, pages = page % 2 == 1, page[:: 2**page_bits]
    slots = torch.where(pages % 2 == 1, pages // 2, -1).int()
    host = rows.clone()
    host[is_hot] = 0
    return Tiered(rows[is_hot], host, slots, page_bits)


def _variant(array: Tiered, *_: Tensor) -> Variant:
    return array.device, array.dtype, array.width, array.slots is not None


def _example(sample: Sample, is_cached: bool) -> tuple[Tiered, Tensor]:
    rows = (sample.noise(40, sample.width, dtype=torch.float32) * 20).to(sample.dtype)
    index = torch.arange(30, device=sample.device) * 7 % 41 - 1
    return example_array(rows, 2) if is_cached else Tiered(rows), index


gather.example(_variant, cases=[(False,), (True,)])(_example)


@scatter.example(_variant, cases=[(False,), (True,)])
def _scatter_example(sample: Sample, is_cached: bool) -> tuple[Tiered, Tensor, Tensor]:
    return *_example(sample, is_cached), sample.rows(30)
