"""A store's sets of nodes and edges under one placement. A plain graph has one of each."""

from functools import cached_property, partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.relations import Relations
from halograph.sharded.rows import Rows
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.edges import PlacedNodes, SpreadEdges, edges_of
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.set_edges import SetEdges


class PlacedUnion:
    """`nodes` and `edges` have a layout for each set. Edges lie with their targets."""

    is_sampled = False

    def __init__(self, adjacency: ShardAdjacency, gathers: Gathers) -> None:
        self.adjacency, self.store, self.sets = adjacency, adjacency.store, adjacency.store.sets
        self.features = WeakValueDictionary[int, Tensor]()
        if self.sets.is_plain:
            self.edges = [edges_of(adjacency, gathers).rows]
            self.nodes = [self.edges[0].nodes]
            return
        self.nodes = [_SetNodes(self, number, gathers) for number in range(len(self.sets.nodes))]
        for nodes in self.nodes:
            nodes.node_sets = self.nodes
        counts = np.bincount(self._edge_type(), minlength=len(self.sets.edges)).tolist()
        self.edges = [
            Layout(counts[n], each.count, partial(self._edge_ids, n), nodes=self.nodes[each.target])
            for n, each in enumerate(self.sets.edges)
        ]

    @cached_property
    @torch.inference_mode(False)
    def relations(self) -> Relations:
        """Collective. A script that runs on batches never needs them."""
        relations = Relations.of(self.adjacency, self.sets, group.to_device(self._edge_type()))
        relations.features = self.features
        return relations

    def retire(self, successor: "PlacedUnion") -> None:
        olds, news = [*self.nodes, *self.edges], [*successor.nodes, *successor.edges]
        for old, new in zip(olds, news, strict=True):
            old.retire(new)
        vars(self).pop("relations", None)
        self.features.clear()

    def edge_index(self, number: int) -> "SpreadEdges | PlacedEdges":
        if self.sets.is_plain:
            return SpreadEdges(self.adjacency, self.edges[0])
        return PlacedEdges(self, number)

    def node_places(self, number: int) -> np.ndarray | slice:
        """Where a set's nodes stand among all that this worker owns."""
        if self.sets.is_plain:
            return slice(None)
        return np.flatnonzero(self.store.is_of_set(number, self.adjacency.own.rows))

    def edge_places(self, number: int) -> np.ndarray:
        """Where a set's edges stand among all that this worker holds."""
        return np.flatnonzero(self._edge_type() == number)

    def set_features(self, number: int, x: Tensor) -> None:
        """These local rows of a node set are constant, so sums over them are worth keeping."""
        if self.sets.is_plain:
            self.adjacency.features = x
        else:
            self.features[number] = x

    def inputs_from(self, own: list[Tensor | None]) -> list[Tensor | None]:
        return own  # The kernels fetch the halos.

    def _edge_type(self) -> np.ndarray:
        edge_type = self.store.edges("edge_type")
        assert edge_type is not None
        return self.adjacency.own.entries(edge_type)

    def _edge_ids(self, number: int) -> Tensor:
        e_id = self.adjacency.own.entries(self.store.e_id)[self.edge_places(number)]
        return group.to_device(e_id.astype(np.int64) - self.sets.edges[number].first)


class _SetNodes(PlacedNodes):
    def __init__(self, union: PlacedUnion, number: int, gathers: Gathers) -> None:
        adjacency, described = union.adjacency, union.sets.nodes[number]
        index = union.store.n_id[adjacency.own.rows[union.node_places(number)]] - described.first
        super().__init__(adjacency, Rows(index, described.count, "node"), gathers, described.first)
        self._features, self._number = union.features, number

    @property
    def features(self) -> Tensor | None:
        return self._features.get(self._number)


class PlacedEdges(SetEdges):
    """Kernels need only its `union`, so the numbers are made if something reads them."""

    union: PlacedUnion

    def __new__(cls, union: PlacedUnion, number: int) -> "PlacedEdges":
        rows = union.edges[number]
        shape = torch.Size((2, rows.total))
        edges = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.int64, device=group.device())
        edges.union, edges.number = union, number
        edges.rows, edges.axis, edges.whole_shape = rows, 1, shape
        return edges

    def make_local(self) -> Tensor:
        store, own, sets = self.union.store, self.union.adjacency.own, self.union.sets
        places = self.union.edge_places(self.number)
        sources = own.entries(store.source)[places]
        targets = own.rows[np.searchsorted(own.indptr, places, "right") - 1]
        edges = sets.edges[self.number]
        ends = [
            store.n_id[positions].astype(np.int64) - sets.nodes[number].first
            for positions, number in ((sources, edges.source), (targets, edges.target))
        ]
        return torch.stack([group.to_device(each) for each in ends])
