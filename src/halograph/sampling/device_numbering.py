"""Numbering a sample's nodes on the device, in lists that end in `PADDING`."""

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = -1  # For which `gather` gives zeros.


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """table[index], in which padding stays padding."""
    return table[index].masked_fill_(index < 0, PADDING)


def number(
    known: Tensor, count: Tensor, sources: Tensor, most: int, *, by_appearance: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """As `draws.draw.number_sources`, for `count` [] real nodes among the `known`: each source's
    place (0 for padding), the nodes [most], and how many of those are real. `by_appearance` is as
    `draws.runs.number_by_appearance`.

    Unlike a table of all nodes, sorting takes no more time or memory in a larger graph.
    """
    ordered, order = torch.cat([known.to(sources.dtype), sources]).sort(stable=True)
    is_first = ordered != F.pad(ordered, (1, 0), value=PADDING)[:-1]
    is_new = is_first & (order >= len(known))
    if by_appearance:
        ranks = torch.empty_like(is_new).scatter_(0, order, is_new).cumsum(0)[order]
    else:
        ranks = is_new.cumsum(0)
    numbers = torch.where(is_new, ranks + (count - 1), order)
    places = numbers[torch.searchsorted(ordered, sources)].masked_fill_(sources < 0, 0)
    nodes = F.pad(known, (0, most + 1 - len(known)), value=PADDING)
    nodes.scatter_(0, numbers.masked_fill_(~is_new, most), ordered.long())  # The last is dropped.
    return places.int() if most < 2**31 else places, nodes[:most], count + is_new.sum()


def keep_loops(places: Tensor, sources: Tensor, targets: Tensor, indptr: Tensor) -> Tensor:
    """Each copy of a repeated seed is the source of its own loops, and not the first copy."""
    entries = torch.arange(len(sources), device=sources.device)
    rows = torch.searchsorted(indptr[1:-1], entries, right=True)
    return torch.where((sources >= 0) & (sources == targets[rows]), rows.to(places.dtype), places)
