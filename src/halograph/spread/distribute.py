"""`hg.distribute`."""

import copy
import tempfile

from torch import Tensor
from torch_geometric.data import Data

from halograph.cluster import group
from halograph.importing.build import build
from halograph.sharded.balancer import Balancer
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.edges import edges_of
from halograph.spread.gathers import Gathers
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Spread


def distribute(data: Data, *, strict: bool = False) -> Data:
    """Collective: `data`, with its node and edge tensors spread over the workers.

    >>> from torch_geometric.data import Data
    >>> data = hg.distribute(Data(torch.eye(3), torch.tensor([[0, 1], [1, 2]])))
    >>> data.x.shape
    torch.Size([3, 3])
    """
    with tempfile.TemporaryDirectory() as folder:
        store = build(folder, data.edge_index, num_nodes=data.num_nodes)._store
        store.check_structure()
    owner = Balancer(store).first_placement(None)
    edges = edges_of(ShardAdjacency(store, owner), Gathers(strict))
    result = copy.copy(data)
    for name, value in data.items():
        if name == "edge_index":
            result[name] = edges
        elif isinstance(value, Tensor) and (data.is_node_attr(name) or data.is_edge_attr(name)):
            rows = edges.rows.nodes if data.is_node_attr(name) else edges.rows
            axis = data.__cat_dim__(name, value) % value.dim()
            result[name] = Spread(local_rows(value, rows, axis).to(group.device()), rows, axis)
    return result
