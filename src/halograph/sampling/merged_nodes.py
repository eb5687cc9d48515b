"""The nodes of all workers' samples, each once, in an order that no worker has a part in.

Several workers may have drawn a node. One that has it nearest to the seeds keeps it: that worker
drew the same edges for it as a lone worker would. Nodes are ordered by their distance from the
seeds, and then by id.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange
from halograph.sharded.lookup import LookUp
from halograph.sharded.rows import Rows
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Spread


class Reached(NamedTuple):
    """The nodes of this worker's sample."""

    ids: Rows
    within: list[int]  # How many are within each number of hops.
    first_seed: int | None  # If the seeds have places in a list, and may repeat: its own first.


class MergedNodes:
    """Collective. `degrees` [reached] are the numbers of edges that each would bring.

    Attributes:
        kept: [own]: which of the reached nodes this worker holds in `rows`.
        places: [reached]: where the batch has each of them first.
        first_edge: [own]: the same for their edges, which are ordered as they are.
    """

    @torch.inference_mode(False)
    def __init__(self, reached: Reached, degrees: Tensor, gathers: Gathers) -> None:
        seats = _seats(reached, degrees)
        self.num_sampled_nodes, self.num_sampled_edges = seats.num_nodes, seats.num_edges[:-1]
        self.places, self.kept = seats.first, (seats.place >= 0).nonzero().flatten()
        self.first_edge, index = seats.first_edge[self.kept], seats.place[self.kept]
        self.rows = Layout(len(index), sum(seats.num_nodes), lambda: index, gathers=gathers)

    def spread(self, local: Tensor, axis: int = 0) -> Spread:
        """From a row for each reached node."""
        if len(self.kept) < local.size(axis) or local.requires_grad:
            local = local.index_select(axis, self.kept.to(local.device))
        return Spread(local, self.rows, axis)

    def of_reached(self, whole: Tensor, axis: int = 0) -> Tensor:
        """Collective and differentiable: back to a row for each reached node."""
        own = local_rows(whole, self.rows, axis).movedim(axis, 0)
        return self._to_reached.moved(lambda index: index.to(own.device))(own).movedim(0, axis)

    @cached_property
    @torch.inference_mode(False)
    def _to_reached(self) -> LookUp:
        return self.rows.look_up(self.places)


class _Seats(NamedTuple):
    """Where some copies of nodes go in the batch, and how large that is at each distance."""

    place: Tensor  # [copies], or -1 for one that is not kept.
    first: Tensor  # [copies]: the place of the node's first kept copy.
    first_edge: Tensor  # [copies], for those that are kept.
    num_nodes: list[int]
    num_edges: list[int]


def _seats(reached: Reached, degrees: Tensor) -> _Seats:
    """Collective. Each worker decides for one run of ids."""
    ids, workers, levels = reached.ids.index, group.num_workers(), len(reached.within)
    within = torch.tensor(reached.within, device=ids.device)
    distance = torch.searchsorted(within, _arange(len(ids)), right=True)
    turn = (ids - group.rank()) % workers  # Among equally near copies, so that all keep as many.
    given, seeds = torch.full_like(ids, -1), reached.within[0]
    if reached.first_seed is not None:
        given[:seeds], turn[:seeds] = reached.first_seed + _arange(seeds), 0
    copies = torch.stack([(ids * levels + distance) * workers + turn, degrees, given], 1)
    if workers == 1:
        return _decide(copies, levels)
    deciders = ids * workers // reached.ids.total
    order = deciders.argsort(stable=True)
    ask = Exchange.sending(deciders.bincount(minlength=workers).tolist())
    seats = _decide(ask(copies[order]), levels)
    answers = ask.transposed(torch.stack(seats[:3], 1))
    place, first, first_edge = torch.empty_like(answers).index_copy_(0, order, answers).T
    return seats._replace(place=place, first=first, first_edge=first_edge)


def _decide(copies: Tensor, levels: int) -> _Seats:
    """Collective, for [copies, 3]: a key that ranks them, the degree, and a given place or -1."""
    keys, order = copies[:, 0].sort(stable=True)
    degrees, given = copies[order, 1], copies[order, 2]
    keys = keys // group.num_workers()
    ids, distance = keys // levels, keys % levels
    is_first = ids != F.pad(ids, (1, 0), value=-1)[:-1]
    kept = (is_first | (given >= 0)).nonzero().flatten()
    kept = kept[distance[kept].to(torch.uint8).argsort(stable=True)]
    distance, degrees = distance[kept], degrees[kept]

    own = distance.new_zeros((2, levels))
    own.index_add_(1, distance, torch.stack([torch.ones_like(degrees), degrees]))
    everyone = torch.from_numpy(group.all_gather(own.flatten().tolist())).long().view(2, levels, -1)
    ends = everyone.flatten(1).cumsum(1).view_as(everyone)[:, :, group.rank()]
    before_nodes, before_edges = (ends.to(own.device) - own.cumsum(1))[:, distance]  # Of others.

    place, first_edge = torch.full_like(ids, -1), torch.zeros_like(ids)
    place[kept] = torch.where(given[kept] >= 0, given[kept], before_nodes + _arange(len(kept)))
    first_edge[kept] = before_edges + degrees.cumsum(0) - degrees
    first = place[is_first][is_first.cumsum(0) - 1]
    place, first, first_edge = (
        torch.empty_like(each).index_copy_(0, order, each) for each in (place, first, first_edge)
    )
    return _Seats(place, first, first_edge, *everyone.sum(2).tolist())


def _arange(count: int) -> Tensor:
    return torch.arange(count, device=group.device())
