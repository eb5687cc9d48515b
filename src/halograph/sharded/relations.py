"""A union graph's `Adjacency` by sets: rows for each node set, and a relation for each edge set."""

import copy
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.ops.product import Terms
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.async_exchange import Parcel
from halograph.sharded.device_plan import LocalPlan
from halograph.sharded.halo_exchange import HaloExchange
from halograph.sharded.placed_adjacency import PlacedAdjacency
from halograph.sharded.product import Product
from halograph.sharded.relation import Entries, Relation
from halograph.sharded.row_sets import RowSets
from halograph.sharded.tensor_cache import TensorCache
from halograph.store.sets import Sets

# A set's columns are its nodes, then its other inputs, then its halo.
_NODES, _INPUTS, _HALO, _PARTS = range(4)


class Relations:
    """It is made by two sorts and one read-back, however many sets there are."""

    @classmethod
    def of(cls, adjacency: Adjacency, sets: Sets, edge_type: Tensor | None) -> "Relations":
        """Kept with the adjacency. An edge with a negative `edge_type` [edges] is in no relation,
        and without types all are in the first."""

        def make() -> Relations:
            if isinstance(adjacency, PlacedAdjacency):
                return cls(adjacency, sets, edge_type)
            hop = copy.copy(adjacency)  # A cycle would keep each batch until the next collection.
            hop.cache = TensorCache(alone=True)
            return cls(hop, sets, edge_type)

        return adjacency.cache.get("relations", [], make)

    def __init__(self, adjacency: Adjacency, sets: Sets, edge_type: Tensor | None) -> None:
        self.adjacency, self.sets, csr = adjacency, sets, adjacency.halo.csr
        self.is_placed = isinstance(adjacency, PlacedAdjacency)
        self.crosses_workers = adjacency.halo.crosses_workers
        self.features = WeakValueDictionary[int, Tensor]()  # As `Adjacency.features`, by set.
        self.cache = TensorCache(alone=True)

        none, target = len(sets.edges), csr.entry_rows()  # `none` is the type of absent edges.
        kind = torch.zeros_like(target) if edge_type is None else edge_type.long()
        kind = kind.masked_fill((kind < 0) | (target == csr.shape[0]), none)
        columns, place, column_bounds = self._sort_columns(kind)
        ordered, edges = kind.int().sort(stable=True)
        edge_bounds = torch.searchsorted(ordered, _numbers(none + 1, ordered))

        # The relations' matrices are stacked: each has a row for every node of its target set.
        num_nodes = column_bounds.diff()[_NODES::_PARTS]
        heights = num_nodes[_table(tuple(each.target for each in sets.edges), csr.device)]
        row = (F.pad(heights.cumsum(0), (1, 0))[kind] + place[target])[edges]
        rows_so_far = F.pad((row != F.pad(row, (1, 0), value=-1)[:-1]).cumsum(0), (1, 0))
        found = torch.cat([edge_bounds, rows_so_far[edge_bounds], column_bounds]).tolist()
        self._edge_bounds, self._target_bounds = found[: none + 1], found[none + 1 : 2 * none + 2]
        bounds = found[2 * none + 2 :]

        def up_to(part: int) -> list[Tensor]:
            firsts = range(0, _PARTS * len(sets.nodes), _PARTS)
            return [columns[bounds[first] : bounds[first + part + 1]] for first in firsts]

        self.nodes = RowSets(adjacency.nodes, sets, up_to(_NODES))
        self.inputs = RowSets(adjacency.inputs, sets, up_to(_INPUTS))
        self._columns, self._edges = up_to(_HALO), edges[: self._edge_bounds[-1]]
        self._row_bounds = [0, *accumulate(self.nodes.counts[each.target] for each in sets.edges)]
        row = row[: len(self._edges)]
        self._degrees = torch.searchsorted(row, _numbers(self._row_bounds[-1] + 1, row)).diff()
        self._sources = place.to(csr.columns.dtype)[csr.columns[self._edges]]
        self._relations: dict[int, Relation] = {}

    @torch.inference_mode(False)
    def __getitem__(self, number: int) -> Relation:
        if number not in self._relations:
            edge_set, ends = self.sets.edges[number], (self.inputs, self.nodes)
            rows = slice(*self._row_bounds[number : number + 2])
            edges = slice(*self._edge_bounds[number : number + 2])
            columns = self._columns[edge_set.source]
            entries = Entries(self._degrees[rows], self._sources[edges], len(columns))
            targets = self._target_bounds[number + 1] - self._target_bounds[number]
            given = (entries, self._edges[edges], targets, columns)
            self._relations[number] = Relation(self.adjacency, edge_set, ends, *given)
        return self._relations[number]

    def split(self, x: Tensor, only: Collection[int] | None = None) -> list[Tensor | None]:
        return self.inputs.split(x, only)

    def join(self, xs: Sequence[Tensor | None]) -> Tensor:
        return self.nodes.join(xs)

    def is_constant(self, number: int, x: Tensor) -> bool:
        """Whether what follows from these rows of a node set alone is worth keeping."""
        return self.is_placed and x is self.features.get(number) and not x.requires_grad

    def product(self, entries: Entries, row_scale: Tensor | None = None) -> Product:
        return Product(LocalPlan(entries.csr(self.adjacency.halo.csr)), Terms(row_scale=row_scale))

    def for_halos(self, number: int, x: Tensor) -> Parcel:
        """Collective: those of a node set's rows x that are in other workers' halos."""
        halo = self.cache.get(("halo", number), [], lambda: self._halo_of(number))
        return Parcel(halo.exchange, Product(LocalPlan(halo.pick), Terms())(x))

    def narrowed(self, numbers: Sequence[int], x: Tensor) -> list[tuple[Relation, Tensor]]:
        """These relations from one node set, each with the rows that it takes of that set's inputs
        and halo x. One with fewer edges than that takes a row for each edge."""
        few = tuple(number for number in numbers if self[number].num_edges < len(x))
        if not few:
            return [(self[number], x) for number in numbers]

        def picking() -> Product:
            sources = torch.cat([self[number].entries.columns for number in few])
            return self.product(Entries.picking(sources, len(x)))

        rows = self.cache.get(("by edge", few), [], picking)(x)
        of_edges = dict(zip(few, rows.split([self[n].num_edges for n in few]), strict=True))
        return [(self[n].by_edge, of_edges[n]) if n in few else (self[n], x) for n in numbers]

    def _sort_columns(self, kind: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The union's columns in order of set and part, each column's place in its set, and where
        each part starts. One more place stands for the target of padding."""
        adjacency, sets = self.adjacency, self.sets
        csr, index, none = adjacency.halo.csr, adjacency.inputs.index, len(sets.nodes)
        number = torch.bucketize(index, _table(tuple(sets.node_ptr[1:]), csr.device), right=True)
        part = _PARTS * number.masked_fill(index < 0, none)
        part[len(adjacency.nodes) :] += _INPUTS
        if csr.shape[1] > len(index):  # A halo's row is known only by the edges that read it.
            read, number = kind < len(sets.edges), index.new_full((csr.shape[1],), none)
            sources = _table(tuple(each.source for each in sets.edges), csr.device)
            number[csr.columns[read]] = sources[kind[read]]
            part = torch.cat([part, _PARTS * number[len(index) :] + _HALO])
        ordered, columns = part.int().sort(stable=True)
        bounds = torch.searchsorted(ordered, _numbers(_PARTS * none + 1, ordered))
        place = columns.new_zeros(len(columns) + 1)
        place[columns] = _numbers(len(columns), columns) - bounds[ordered - ordered % _PARTS]
        return columns, place, bounds

    def _halo_of(self, number: int) -> HaloExchange:
        assert isinstance(self.adjacency, PlacedAdjacency)
        positions = self.adjacency.halo.nodes[self._columns[number].cpu().numpy()]
        own, halo = np.split(positions, [self.inputs.counts[number]])
        counts = np.bincount(self.adjacency.owner[halo], minlength=group.num_workers())
        return HaloExchange.asking(halo, counts.tolist(), own)


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


@lru_cache(maxsize=32)
def _table(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since a copy to a card would make the host wait at each step."""
    return torch.tensor(values, dtype=torch.int64, device=device)
