"""From a spread index to the addresses of the rows that it names."""

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.sharded.addresses import Addresses
from halograph.spread.layout import Layout

ID_TYPES = (torch.int32, torch.int64)


class OutOfRange(HalographError, IndexError, RuntimeError):
    """torch raises either of those, depending on the function and on the shapes."""


def addresses_of(ids: Tensor, held: Layout, rows: Layout, *, wraps: bool = False) -> Addresses:
    """Collective: of the `rows` named by `ids` [...], the local part of an index on `held`.
    Negative ones count from the end if the function `wraps` them."""
    alone = held.is_closed and rows is held.nodes
    addresses, lowest = rows.addresses.get(ids, lambda: _plan(ids, rows, alone), alone=alone)
    if lowest < 0 and not wraps:
        raise _out_of_range(lowest, rows.total)
    return addresses


def check_range(ids: Tensor, total: int, *, wraps: bool, alone: bool = False) -> int:
    """Collective, unless `alone`: all raise if any has an id out of range. Gives the lowest id,
    or a bound of zero."""
    lowest, highest = map(int, ids.aminmax()) if ids.numel() else (0, -1)
    if not alone and group.num_workers() > 1:
        lows, highs = group.all_gather([lowest, highest])
        lowest, highest = int(lows.min()), int(highs.max())
    if highest >= total or lowest < (-total if wraps else 0):
        raise _out_of_range(highest if highest >= total else lowest, total)
    return min(lowest, 0)


def as_vector(index: Tensor, dim: int) -> Tensor | None:
    """The vector along `dim` that `index` is expanded from, if it is."""
    others = [axis for axis in range(index.dim()) if axis != dim]
    if not all(index.size(d) == 1 or (index.size(d) and not index.stride(d)) for d in others):
        return None
    return index[tuple(0 if axis in others else slice(None) for axis in range(index.dim()))]


def expanded(vector: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `as_vector`."""
    return vector[(...,) + (None,) * (len(shape) - dim - 1)].expand(shape)


def _out_of_range(index: int, total: int) -> OutOfRange:
    return OutOfRange(f"The index {index:,} is out of range for a tensor of {total:,} rows.")


def _plan(ids: Tensor, rows: Layout, alone: bool) -> tuple[Addresses, int]:
    ids = ids.flatten().to(group.device(), torch.int64)
    lowest = check_range(ids, rows.total, wraps=True, alone=alone)
    if lowest < 0:
        ids = ids % rows.total
    places = rows.places_of(ids)
    cut = (places < 0).nonzero().flatten()
    if alone and len(cut):
        raise HalographError(
            f"An index computed from a batch's edges names node {int(ids[cut[0]]):,}, which is in "
            "another worker's part of the batch. Index by the nodes that the edges name."
        )
    if alone or not group.all_reduce_any(len(cut) > 0):
        return Addresses(places, rows.count, places.new_empty(0)), lowest
    halo, in_halo = _distinct(ids[cut], rows)
    way = rows.look_up(halo)
    assert way.places is not None
    places[cut] = rows.count + way.places[in_halo]
    return Addresses(places, rows.count, way.served, way.exchange), lowest


def _distinct(ids: Tensor, rows: Layout) -> tuple[Tensor, Tensor]:
    """As `unique` with its inverse, but with no sort where a number for each row is cheap."""
    if rows.total > 16 * len(ids):
        return ids.unique(return_inverse=True)
    is_named = ids.new_zeros(rows.total, dtype=torch.bool).index_fill_(0, ids, True)
    return is_named.nonzero().flatten(), is_named.cumsum(0)[ids] - 1
