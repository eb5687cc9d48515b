"""From the edges of a `Data` or a `HeteroData` to a store of them."""

from typing import TypeGuard

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from halograph.base.errors import HalographError
from halograph.cluster import machine
from halograph.spread.edges import SpreadEdges
from halograph.spread.moving import MovingGraph
from halograph.spread.placed import PlacedEdges
from halograph.spread.tensor import Spread
from halograph.store.format import Store


def graph_of(data: Data | HeteroData) -> MovingGraph | None:
    """The distributed graph whose very sets `data` still has, in their order, if there is one."""
    given = [part.get("edge_index") for part in data.edge_stores]
    issued = [x for x in given if isinstance(x, SpreadEdges | PlacedEdges) and x.is_unchanged]
    graph = issued[0].rows.graph if issued and len(issued) == len(given) else None
    if not isinstance(graph, MovingGraph) or [x.rows.current for x in issued] != graph.edges:
        return None
    sets = graph.union.sets
    if not sets.is_plain and (
        isinstance(data, Data) or data.metadata() != (sets.node_types, sets.edge_types)
    ):
        return None
    counts = [part.num_nodes for part in data.node_stores]
    return graph if counts == [rows.total for rows in graph.nodes] else None


def store_of(data: Data | HeteroData) -> Store:
    """Collective: a new store of the edges alone. Its sets are in the order of `data`'s."""
    if isinstance(data, Data):
        return machine.structure_of(_edges_in(data.stores[0]), int(data.num_nodes or 0))
    if not data.edge_types:
        raise HalographError(
            "This HeteroData has no edges. Set some, as data['user', 'rates', 'item'].edge_index."
        )
    return machine.structure_of(bare_edges(data))


def bare_edges(data: HeteroData) -> HeteroData:
    """Collective: its sets with their sizes and their whole edges, and nothing else."""
    bare = HeteroData()
    for name, part in data.node_items():
        # A set that does not tell its size has the nodes that edges name.
        bare[name].update({"num_nodes": int(part.num_nodes)} if part.can_infer_num_nodes else {})
    for key, part in data.edge_items():
        bare[key].edge_index = _edges_in(part)
    return bare


def is_matrix(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or value.layout not in (torch.sparse_coo, torch.sparse_csr):
        return False
    return value.dim() == value.sparse_dim() == 2 and not value.requires_grad


def _edges_in(part: BaseStorage) -> Tensor:
    """[2, edges], which say where the nodes should be."""
    if isinstance(edges := part.get("edge_index"), Spread):
        return edges.whole("distribute", asked=True)
    if edges is not None:
        return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
    for name in ("adj_t", "adj"):
        if is_matrix(matrix := part.get(name)):
            ends = matrix.to_sparse_coo()._indices()
            return ends.flip(0) if name == "adj_t" else ends
    return torch.empty((2, 0), dtype=torch.int64)
