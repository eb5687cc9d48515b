"""A graph's `edge_index` as a spread tensor."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.rows import Rows
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread


class SpreadEdges(Spread):
    """[2, edges] of the user's node indices, each edge with its target's owner.

    Layers with kernels need only its `adjacency`, so the numbers are made if something reads them.
    """

    adjacency: Adjacency

    def __new__(cls, adjacency: Adjacency, rows: Layout) -> "SpreadEdges":
        shape, device = (2, rows.total), adjacency.nodes.index.device
        edges = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.int64, device=device)
        edges.adjacency, edges.rows, edges.axis = adjacency, rows, 1
        edges.whole_shape = torch.Size(shape)
        return edges

    def make_local(self) -> Tensor:
        adjacency = self.adjacency
        assert isinstance(adjacency, ShardAdjacency)
        store, own = adjacency.store, adjacency.own
        targets = np.repeat(store.n_id[own.rows], np.diff(own.indptr))
        sources = store.n_id[own.entries(store.source)]
        return torch.stack([group.to_device(ends.astype(np.int64)) for ends in (sources, targets)])

    @property
    def is_unchanged(self) -> bool:
        """Whether `adjacency` still has these edges."""
        return "local" not in vars(self) or self.local._version == 0


def edges_of(adjacency: ShardAdjacency, gathers: Gathers) -> SpreadEdges:
    """Its `rows` are the layout of the edges, and their `nodes` that of the nodes."""
    nodes, total = PlacedNodes(adjacency, adjacency.nodes, gathers), adjacency.store.num_edges
    rows = Layout(adjacency.num_edges, total, lambda: adjacency.edges.index, nodes=nodes)
    if adjacency.held_out is not None:
        rows = _without_gaps(rows, adjacency, adjacency.held_out)
    return SpreadEdges(adjacency, rows)


def _without_gaps(edges: Layout, adjacency: ShardAdjacency, held_out: np.ndarray) -> Layout:
    """The edges that are not `held_out` [all edges], numbered anew in the user's order."""

    def index() -> Tensor:
        gaps = np.sort(adjacency.store.e_id[held_out > 0])
        e_id = adjacency.own.entries(adjacency.store.e_id).astype(np.int64)
        return group.to_device(e_id - gaps.searchsorted(e_id))

    total = edges.total - int(np.count_nonzero(held_out > 0))
    return Layout(edges.count, total, index, nodes=edges.nodes)


class PlacedNodes(Layout):
    """Their owners are known from the placement, with no collective."""

    def __init__(
        self, adjacency: ShardAdjacency, own: Rows, gathers: Gathers, first: int = 0
    ) -> None:
        """They are the set whose indices in the union start at `first`."""
        super().__init__(len(own), own.total, lambda: own.index, gathers=gathers)
        self._adjacency, self._first = adjacency, first

    @property
    def features(self) -> Tensor | None:
        return self._adjacency.features

    @cached_property
    @torch.inference_mode(False)
    def owners(self) -> Tensor:
        positions = self._adjacency.store.position[self._first : self._first + self.total]
        return group.to_device(self._adjacency.owner[positions].astype(np.int32))
