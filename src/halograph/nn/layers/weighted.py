"""GraphSAGE's layer for edges with weights, which PyG's SAGEConv does not take."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GraphConv

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.product import Terms
from halograph.nn.layers.linear import weight_of
from halograph.nn.neighbours import NeighbourSum
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges


class WeightedMeanConv(GraphConv):
    """lin_rel(sum of w * x over the neighbours / sum of |w|) + lin_root(x).

    Equal weights give SAGEConv, and the weights' unit does not matter.
    """

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        def summed(rows: Tensor, weight: Tensor) -> Tensor:
            weight = weight.to(sum_dtype(x.dtype))
            return self.propagate(edge_index, x=(rows, rows), edge_weight=weight, size=None)

        total = summed(x.new_ones(len(x), 1), edge_weight.abs())
        mean = summed(x, edge_weight) / total.masked_fill(total == 0, 1)
        return self.lin_rel(mean.to(x.dtype)) + self.lin_root(x)


def weighted_mean(conv: Any, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor) -> Tensor:
    """The layer's forward on a shard or a hop."""
    adjacency, dtype = edge_index.adjacency, sum_dtype(x.dtype)

    def terms() -> Terms:
        values = edge_weight.to(dtype)
        if isinstance(adjacency, Hop) and adjacency.sample.chances is not None:
            # Drawn by weight, a heavy edge would count twice over.
            values = values / torch.from_numpy(adjacency.sample.chances[adjacency.range]).to(values)
        total = torch.segment_reduce(values.abs(), "sum", lengths=adjacency.in_degree, unsafe=True)
        return Terms(values, row_scale=total.masked_fill(total == 0, 1).reciprocal())

    neighbours = NeighbourSum(edge_index, ("weighted mean", dtype), edge_weight, terms)
    weight, root_weight = weight_of(conv.lin_rel, x), weight_of(conv.lin_root, x)
    return neighbours.project(x, weight, conv.lin_rel.bias, root_weight)
