"""Putting arrays in their home: all on the card, or only their hottest pages."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.homes.choice import SLOT_BYTES, Choice, Home, Room, choose
from halograph.homes.pieces import Pieces, slices
from halograph.homes.pinned import pinned_once
from halograph.kernels.ops.gather import Tiered

PAGE_BITS = 6  # For arrays with a few bytes to a row, such as edges, where a slot each is too dear.


class Settled(NamedTuple):
    arrays: dict[str, Tiered]
    choice: Choice
    room: Room  # That is left.


def settle(
    arrays: dict[str, Pieces],
    room: Room,
    page_bits: int = 0,
    heat: Callable[[], np.ndarray] | None = None,
    *,
    spare: int = 0,
) -> Settled | None:
    """Collective: a home for read-only arrays of one length, or None if they stay in their files.

    `heat()` says how often each page is read, and is called only if the card gets some but not
    all. They leave `spare` bytes of the room on the card.
    """
    device, size = group.device(), sum(array.nbytes for array in arrays.values())
    pages = count_pages(max((array.shape[0] for array in arrays.values()), default=0), page_bits)
    room = room.for_one_copy()
    choice = choose(size, pages, room._replace(card=max(0, room.card - spare)))
    if choice.home is Home.CARD:
        whole = {name: Tiered(array.to(device)) for name, array in arrays.items()}
        return Settled(whole, choice, Room(room.card - size, room.host))
    if size > room.host:
        return None

    count, hot, slots = int(choice.share * pages), torch.arange(0), None
    if count:
        counts = np.zeros(pages) if heat is None else group.on_all_workers(heat)
        hot = hottest(torch.from_numpy(counts), count)
        slots = slots_of(hot, pages).to(device)
    tiered = {}
    for name, array in arrays.items():
        if not array.nbytes:  # CUDA pins nothing that is empty.
            tiered[name] = Tiered(array.to(device))
        elif (host := pinned_once(array)) is not None:
            tiered[name] = Tiered(copy_pages(host, hot, page_bits), host, slots, page_bits)
        else:
            return None
    taken = count * size // pages + (pages * SLOT_BYTES if count else 0)
    left = Room(room.card - taken, room.host - size)
    return Settled(tiered, Choice(Home.CACHED, count / pages), left)


def count_pages(rows: int, page_bits: int) -> int:
    return -(-rows >> page_bits)


def hottest(counts: Tensor, count: int) -> Tensor:
    """[count], ascending: the pages with the highest `counts`. Of equal ones, the first win."""
    return counts.argsort(descending=True, stable=True)[:count].sort().values


def slots_of(hot: Tensor, pages: int) -> Tensor:
    slots = torch.full((pages,), -1, dtype=torch.int32, device=hot.device)
    slots[hot] = torch.arange(len(hot), dtype=torch.int32, device=hot.device)
    return slots


def copy_pages(host: Tensor, hot: Tensor, page_bits: int = 0) -> Tensor:
    """The `hot` pages of `host`, on the card."""
    hot, within = hot.cpu(), torch.arange(2**page_bits)
    shape = (len(hot) << page_bits, *host.shape[1:])
    card = torch.empty(shape, dtype=host.dtype, device=group.device())
    for part in slices(len(hot), host[:1].nbytes << page_bits):
        rows = ((hot[part, None] << page_bits) + within).flatten().clamp(max=len(host) - 1)
        card[part.start << page_bits : part.stop << page_bits] = host[rows]
    return card
