"""A store's edges and features where a card's kernels can read them, for sampling on the card."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice, tiers
from halograph.homes.choice import Choice, Home
from halograph.homes.pieces import Pieces
from halograph.homes.tiers import settle
from halograph.kernels.ops.gather import Tiered
from halograph.sampling.hotness import Ahead, Hotness
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.splits.nodes import Split
from halograph.store.format import Store

_IN_FILES = {"edges": Choice(Home.FILES), "features": Choice(Home.FILES)}


@dataclass(frozen=True, eq=False)
class Resident:
    """Nodes are positions in the store. Edges are in its order, without the held-out ones."""

    store: Store
    indptr: Tensor  # [nodes + 1]
    n_id: Tensor  # [nodes]
    position: Tensor  # [nodes], by id.
    degrees: Tensor  # [nodes, columns], as in `degrees`.
    source: Tiered  # [edges]
    of_edges: dict[str, Tiered]  # `e_id`, and the other edge arrays that the store has.
    of_nodes: dict[str, Tiered]  # `x` and `y`, likewise.
    max_degree: int
    homes: dict[str, Choice]

    @property
    def num_nodes(self) -> int:
        return len(self.n_id)

    @property
    def num_edges(self) -> int:
        return self.source.shape[0]


class Messages(NamedTuple):
    """The edges of a store that a split does not hold out."""

    store: Store
    kept: np.ndarray | None  # [the store's edges], or None for all.
    indptr: np.ndarray  # [nodes + 1]

    @classmethod
    def of(cls, sampler: Sampler, split: Split | None) -> "Messages":
        store = sampler.store
        store.check_positions("source", store.source)  # No kernel checks them.
        if split is None:
            return cls(store, None, store.indptr)
        kept = sampler.edge_split(split).codes <= 0
        left_out = np.searchsorted(np.flatnonzero(~kept), store.indptr)
        return cls(store, kept, store.indptr - left_out)

    def arrays(self, *names: str) -> dict[str, Pieces]:
        found = {name: self.store.edges(name) for name in names}
        return {name: Pieces.of(a, self.kept) for name, a in found.items() if a is not None}


def resident_of(
    source: Source, split: Split | None, both_ways: bool, ahead: Ahead
) -> Resident | None:
    """Collective: one for all who ask, for as long as any holds it. None: the host must sample.

    `ahead()` gives a few batches, which tell the hottest rows if not all fit the card.
    """
    if group.device().type == "cpu":
        return None
    if group.all_reduce_any(not isinstance(source, Sampler)) or not isinstance(source, Sampler):
        return None
    residents, key = current_worker().residents, _key(source, split, both_ways)
    resident = residents.get(key)
    if group.all_reduce_any(resident is None):
        resident = _move_in(source, split, both_ways, ahead)
    if not isinstance(resident, Resident):
        return None
    residents[key] = resident
    return resident


def homes_of(source: Source, split: Split | None, both_ways: bool) -> dict[str, Choice]:
    """Where the edges and the features of such batches are now."""
    if not isinstance(source, Sampler):
        return {}
    resident = current_worker().residents.get(_key(source, split, both_ways))
    homes = resident.homes if isinstance(resident, Resident) else _IN_FILES
    return homes if source.metadata.num_features else {"edges": homes["edges"]}


def _key(sampler: Sampler, split: Split | None, both_ways: bool) -> Hashable:
    return id(sampler.store), split, both_ways


def _move_in(
    sampler: Sampler, split: Split | None, both_ways: bool, ahead: Ahead
) -> Resident | None:
    store, device, room = sampler.store, group.device(), choice.free_room()
    if not room.card:
        return None
    of_messages = sampler.of_messages(both_ways)
    edges = group.on_all_workers(lambda: Messages.of(of_messages, split))
    degrees = of_messages._degrees(split).of(np.arange(store.num_nodes))
    on_card = (edges.indptr, store.n_id, store.position, degrees)
    room = room._replace(card=room.card - sum(array.nbytes for array in on_card))
    if room.card < 0:
        return None

    sibling = _sibling(store)
    names = () if sibling else ("x", "y")
    of_nodes = {name: Pieces.of(a) for name in names if (a := store.nodes(name)) is not None}
    heat, bits = Hotness(sampler, edges.indptr, ahead), tiers.PAGE_BITS
    # Features may claim half of the card from the edges. What few models read comes last.
    spare = min(room.card // 2, sum(array.nbytes for array in of_nodes.values()))
    drawn = edges.arrays("source", "edge_weight", "edge_type")
    if not (first := settle(drawn, room, bits, heat.of_pages, spare=spare)):
        return None
    if not (rows := settle(of_nodes, first.room, 0, heat.of_nodes)):
        return None
    if not (last := settle(edges.arrays("e_id", "edge_attr"), rows.room, bits, heat.of_pages)):
        return None

    of_edges = first.arrays | last.arrays
    indptr, n_id, position, table = (Pieces.of(array).to(device) for array in on_card)
    return Resident(
        store=store,
        indptr=indptr,
        n_id=n_id,
        position=position,
        degrees=table,
        source=of_edges.pop("source"),
        of_edges=of_edges,
        of_nodes=sibling.of_nodes if sibling else rows.arrays,
        max_degree=int(np.diff(edges.indptr).max(initial=0)),
        homes={
            "edges": first.choice,
            "features": sibling.homes["features"] if sibling else rows.choice,
        },
    )


def _sibling(store: Store) -> Resident | None:
    """Collective: one with the same features, and other edges."""
    residents = current_worker().residents.values()
    found = next((r for r in residents if isinstance(r, Resident) and r.store is store), None)
    return None if group.all_reduce_any(found is None) else found
