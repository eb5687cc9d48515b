"""A batch of links on a card: its pairs, their negatives, the seeds, and the edges to bar."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.base.indices import index_dtype
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding.unique import PaddedKeys
from halograph.homes import tiers
from halograph.homes.choice import Need
from halograph.homes.pieces import Pieces, slices
from halograph.kernels.ops.gather import Tiered, gather
from halograph.kernels.ops.negatives import Edges, Rules, has_kernels, negatives, runs
from halograph.sampling.requests import Source
from halograph.sampling.resident import Messages, Resident, loaders_room
from halograph.sampling.sampler import Sampler
from halograph.splits import links
from halograph.splits.negatives import BOTH_ENDS, EITHER_END
from halograph.splits.nodes import Split


class LinkStep(NamedTuple):
    """Its shapes follow from the number of links alone."""

    seeds: Tensor  # The ends of the pairs: distinct ids, ascending, and then -1.
    num_seeds: Tensor  # []: those that are not -1.
    places: Tensor  # [2, pairs] among the seeds: this worker's links, and then their negatives.
    barred: Tensor  # [2, runs]: first and stop, ascending. Any empty ones come last.


@dataclass(frozen=True)
class DeviceLinks:
    pairs: Tiered  # [links, 2] ids.
    messages: Edges
    avoided: Edges  # No negative is one of these.
    pools: tuple[Tensor, ...]
    rules: Rules
    count: int  # Of negatives for each link.

    def draw(self, numbers: Tensor, own: slice, key: Tensor) -> LinkStep:
        """For this worker's share of the links with these `numbers`. It reads nothing back."""
        pairs = gather(self.pairs, numbers).T.long()
        draw = (key, self.count, self.avoided, self.pools, self.rules)
        drawn = negatives(pairs[:, own], numbers[own], *draw)
        nodes = torch.cat([pairs[:, own], drawn.flatten(1)], 1)
        seeds = PaddedKeys(nodes.flatten(), len(self.messages.position))
        places = seeds.places.view(nodes.shape)
        return LinkStep(seeds.keys, (seeds.keys >= 0).sum(), places, self._barred(pairs))

    def _barred(self, pairs: Tensor) -> Tensor:
        """The runs of edges that join any of `pairs`, either way. Each is there once."""
        found = runs(torch.cat([pairs, pairs.flip(0)], 1), self.messages)
        nowhere = self.messages.source.shape[0]
        found = _by_first(found.masked_fill(found[0] == found[1], nowhere))
        is_repeat = found[0, 1:] == found[0, :-1]
        found[:, 1:].masked_fill_(is_repeat, nowhere)
        return _by_first(found)


def _by_first(found: Tensor) -> Tensor:
    """Runs that are equal or disjoint have their stops in the order of their firsts."""
    return found.sort(dim=1).values


def device_links(
    source: Source,
    resident: Resident,
    split: Split | None,
    both_ways: bool,
    edges: int | np.ndarray,
    count: int,
    is_scored: bool,
    ends: int,
    need: Need | None = None,
) -> DeviceLinks | None:
    """Collective: for a part of the split, or for pairs [2, n]. None: the host must draw them.

    `resident` is for this `split` and `both_ways`.
    """
    assert isinstance(source, Sampler)
    device, room, drawer = group.device(), loaders_room(need), source._negatives(split)
    pools = [Pieces.of(array) for array in drawer.pools(is_scored)]
    room = room._replace(card=room.card - sum(array.nbytes for array in pools))
    messages = avoided = Edges(resident.indptr, resident.source, resident.position)
    if both_ways or is_scored:  # Negatives go by the edges as given.
        given = Messages.of(source, None if is_scored else split)
        room = room._replace(card=room.card - given.indptr.nbytes)
        if not (settled := tiers.settle(given.arrays("source"), room, tiers.PAGE_BITS)):
            return None
        indptr, room = Pieces.of(given.indptr).to(device), settled.room
        avoided = Edges(indptr, settled.arrays["source"], resident.position)
    rules = Rules(ends == EITHER_END, ends == BOTH_ENDS, drawer.order(is_scored))
    if group.all_reduce_any(not has_kernels(messages, avoided, rules)):
        return None
    pairs = _pairs(source, split, edges)
    if not (settled := tiers.settle({"pairs": pairs}, room, tiers.PAGE_BITS)):
        return None
    on_card = tuple(array.to(device) for array in pools)
    made = DeviceLinks(settled.arrays["pairs"], messages, avoided, on_card, rules, count)
    current_worker().residents[id(made)] = made  # So that it counts for later loaders.
    return made


def _pairs(sampler: Sampler, split: Split | None, edges: int | np.ndarray) -> Pieces:
    """[links, 2]"""
    if isinstance(edges, np.ndarray):
        return Pieces.of(edges.T)
    store, parts = sampler.store, sampler.edge_split(split)

    def read() -> Iterator[np.ndarray]:
        for piece in slices(store.num_edges, 16):
            yield links.ends_of(store, piece.start + np.flatnonzero(parts.codes[piece] == edges)).T

    return Pieces((parts.sizes[edges], 2), np.dtype(index_dtype(store.num_nodes)), read)
