"""A store's edges and features where a card's kernels can read them, for sampling on the card."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice, tiers
from halograph.homes.choice import Choice, Home, Need, Room
from halograph.homes.pieces import Pieces, slices
from halograph.homes.tiers import Settled, settle
from halograph.kernels.ops.gather import Tiered
from halograph.sampling.hotness import HOTNESS_BYTES, Ahead, Hotness
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.sampling.slots import OF_NODE_SETS
from halograph.sampling.typed_draws import arrays_of_edges, arrays_of_nodes
from halograph.splits.nodes import Split
from halograph.store.format import Store

_IN_FILES = {"edges": Choice(Home.FILES), "features": Choice(Home.FILES)}

_ToSettle = tuple[dict[str, Pieces], Callable[[], np.ndarray] | None]  # Arrays, and their heat.


@dataclass(frozen=True, eq=False)
class Resident:
    """Nodes are positions in the store. Edges are in its order, without the held-out ones."""

    store: Store
    indptr: Tensor  # [nodes + 1]
    n_id: Tensor  # [nodes]
    position: Tensor  # [nodes], by id.
    # A plain graph's `degrees`. A typed one's `row` and any `time` and `key`, and its `loops`.
    tables: dict[str, Tensor]
    source: Tiered  # [edges]
    of_edges: dict[str, Tiered]  # `e_id`, and the other edge arrays that the store has.
    of_nodes: dict[str, Tiered]  # `x` and `y`, likewise, or each set's.
    of_edge_sets: dict[str, Tiered]  # In the user's order.
    max_degree: int
    longest_runs: list[int]  # As in `TypedDraws`.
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
    codes: np.ndarray | None  # [the store's edges]: above 0 for those that are held out.
    indptr: np.ndarray  # [nodes + 1]

    @classmethod
    def of(cls, sampler: Sampler, split: Split | None) -> "Messages":
        store = sampler.store
        store.check_positions("source", store.source)  # No kernel checks them.
        if split is None:
            return cls(store, None, store.indptr)
        codes, indptr, before = sampler.edge_split(split).codes, store.indptr.copy(), 0
        for edges in slices(len(codes), 8):
            left_out = edges.start + np.flatnonzero(codes[edges] > 0)
            nodes = slice(*np.searchsorted(store.indptr, [edges.start, edges.stop], "right"))
            indptr[nodes] -= before + np.searchsorted(left_out, store.indptr[nodes])
            before += len(left_out)
        return cls(store, codes, indptr)

    def arrays(self, *names: str) -> dict[str, Pieces]:
        return {name: self._kept(a) for name in names if (a := self.store.edges(name)) is not None}

    def _kept(self, array: np.ndarray) -> Pieces:
        if (codes := self.codes) is None:
            return Pieces.of(array)

        def read() -> Iterator[np.ndarray]:
            return (array[rows][codes[rows] <= 0] for rows in slices(len(array), array[:1].nbytes))

        return Pieces((int(self.indptr[-1]), *array.shape[1:]), array.dtype, read)


def resident_of(
    source: Source, split: Split | None, both_ways: bool, ahead: Ahead, need: Need | None = None
) -> Resident | None:
    """Collective: one for all who ask, for as long as any holds it. None: the host must sample.

    `ahead()` gives a few batches, which tell the hottest rows if not all fit the card. It leaves
    room for the model's `need`, if that is known.
    """
    if group.device().type == "cpu":
        return None
    if group.all_reduce_any(not isinstance(source, Sampler)) or not isinstance(source, Sampler):
        return None
    residents, key = current_worker().residents, _key(source, split, both_ways)
    resident = residents.get(key)
    if group.all_reduce_any(resident is None):
        room = loaders_room(need)
        resident = _move_in(source, split, both_ways, ahead, room) if room.card else None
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


def loaders_room(need: Need | None) -> Room:
    """Collective: what all of this worker's loaders may still take."""
    leaves = tree_leaves([vars(each) for each in current_worker().residents.values()])
    held = {t.data_ptr(): t.nbytes for t in leaves if isinstance(t, Tensor) and not t.is_cpu}
    return choice.room_for_loaders(sum(held.values()), need)


def _move_in(
    sampler: Sampler, split: Split | None, both_ways: bool, ahead: Ahead, room: Room
) -> Resident | None:
    of_messages, sibling = sampler.of_messages(both_ways), _sibling(sampler.store)
    store, device = of_messages.store, group.device()
    tables = _tables(of_messages, split)
    ids = [] if sibling else [Pieces.of(store.n_id), Pieces.of(store.position)]
    node_sets = {} if sibling else _node_sets(store)
    of_nodes = [array for arrays in node_sets.values() for array in arrays.values()]
    room = room._replace(
        card=room.card
        - store.indptr.nbytes
        - sum(array.nbytes for array in (*tables.values(), *ids)),
        host=room.host - store.num_nodes * HOTNESS_BYTES,
    )
    # Before any pass over a graph that is plainly too large.
    largest = max([store.e_id.nbytes, *(array.nbytes for array in of_nodes)])
    if room.card < 0 or largest > max(room.card, room.for_one_copy().host):
        return None

    edges = group.on_all_workers(lambda: Messages.of(of_messages, split))
    heat, bits = Hotness(sampler, edges.indptr, ahead), tiers.PAGE_BITS
    # Features may claim half of the card from the edges. What few models read comes last.
    spare = min(room.card // 2, sum(array.nbytes for array in of_nodes))
    drawn, others = (
        edges.arrays("source", "edge_weight", "edge_type", "time"),
        edges.arrays("e_id", "edge_attr"),
    )
    if not (first := settle(drawn, room, bits, heat.of_pages, spare=spare)):
        return None
    of_sets = [(arrays, partial(heat.of_set, store, n)) for n, arrays in node_sets.items()]
    if not (rows := _settle_each(of_sets, first.room, 0)):
        return None
    if not (last := settle(others, rows.room, bits, heat.of_pages)):
        return None
    if not (of_edge_sets := _settle_edge_sets(store, last.room)):
        return None

    of_edges = first.arrays | last.arrays
    n_id, position = (sibling.n_id, sibling.position) if sibling else (a.to(device) for a in ids)
    return Resident(
        store=sampler.store,
        indptr=Pieces.of(edges.indptr).to(device),
        n_id=n_id,
        position=position,
        tables={name: table.to(device) for name, table in tables.items()},
        source=of_edges.pop("source"),
        of_edges=of_edges,
        of_nodes=sibling.of_nodes if sibling else rows.arrays,
        of_edge_sets=of_edge_sets.arrays,
        max_degree=int(np.diff(edges.indptr).max(initial=0)),
        longest_runs=[] if sampler.typed is None else sampler.typed.longest_runs,
        homes={
            "edges": _together(first, last, of_edge_sets),
            "features": sibling.homes["features"] if sibling else rows.choice,
        },
    )


def _node_sets(store: Store) -> dict[int, dict[str, Pieces]]:
    """Each set's arrays, by its number."""
    if store.sets.is_plain:
        return {
            0: {name: Pieces.of(a) for name in OF_NODE_SETS if (a := store.nodes(name)) is not None}
        }
    numbers = range(len(store.sets.nodes))
    return {number: _in_pieces(arrays_of_nodes(store, number)) for number in numbers}


def _in_pieces(arrays: dict[str, np.ndarray]) -> dict[str, Pieces]:
    return {name: Pieces.of(array) for name, array in arrays.items()}


def _settle_each(sets: Sequence[_ToSettle], room: Room, page_bits: int) -> Settled | None:
    """Collective. The smaller sets come first, since each of their rows tends to be read more."""
    parts = []
    for arrays, heat in sorted(sets, key=lambda each: sum(a.nbytes for a in each[0].values())):
        if not (part := settle(arrays, room, page_bits, heat)):
            return None
        parts.append(part)
        room = part.room
    settled = {name: array for part in parts for name, array in part.arrays.items()}
    return Settled(settled, parts[0].choice if len(parts) == 1 else _together(*parts), room)


def _settle_edge_sets(store: Store, room: Room) -> Settled | None:
    """Collective. A reverse shares the arrays of its original."""
    sets = [] if store.sets.is_plain else store.sets.edges
    arrays = [arrays_of_edges(store, number) for number in range(len(sets))]
    given = [
        (_in_pieces(arrays[n]), None) for n, each in enumerate(sets) if each.reverse_of is None
    ]
    if settled := _settle_each(given, room, tiers.PAGE_BITS):
        for own, edges in zip(arrays, sets, strict=True):
            if edges.reverse_of is not None:
                shared = (settled.arrays[name] for name in arrays[edges.reverse_of])
                settled.arrays.update(zip(own, shared, strict=True))
    return settled


def _tables(sampler: Sampler, split: Split | None) -> dict[str, Pieces]:
    if sampler.typed is None:
        return {"degrees": _degrees(sampler, split)}
    store, names = sampler.store, ("row", "time", "key")
    of_nodes = {name: array for name in names if (array := store.nodes(name)) is not None}
    return _in_pieces(of_nodes | {"loops": sampler.typed.loops})


def _degrees(sampler: Sampler, split: Split | None) -> Pieces:
    degrees, nodes = sampler._degrees(split), sampler.store.num_nodes
    blank = degrees.of(np.arange(0))

    def read() -> Iterator[np.ndarray]:
        # Counting a node takes about 100 bytes for a moment.
        return (degrees.of(np.arange(part.start, part.stop)) for part in slices(nodes, 100))

    return Pieces((nodes, blank.shape[1]), blank.dtype, read)


def _together(*parts: Settled) -> Choice:
    """One home for all their arrays, with the share of their bytes that the card has."""
    if all(part.choice.home is Home.CARD for part in parts):
        return parts[0].choice if parts else Choice(Home.CARD, 1.0)
    arrays = [array for part in parts for array in part.arrays.values()]
    size = sum(array.shape.numel() * array.dtype.itemsize for array in arrays)
    return Choice(Home.CACHED, sum(array.card.nbytes for array in arrays) / size)


def _sibling(store: Store) -> Resident | None:
    """Collective: one with the same features, and other edges."""
    residents = current_worker().residents.values()
    found = next((r for r in residents if isinstance(r, Resident) and r.store is store), None)
    return None if group.all_reduce_any(found is None) else found
