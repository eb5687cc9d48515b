"""Layers that spread rows under GCN's normalisation: GCN2Conv, APPNP, SGConv and LGConv."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.dense import project_sum
from halograph.kernels.ops.dropout import dropout
from halograph.kernels.ops.product import Terms
from halograph.nn.forward_pass import current_pass
from halograph.nn.layers.linear import weight_of
from halograph.nn.neighbours import NeighbourSum, gcn_sum, plain_sum
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges


def gcn2(
    conv: Any, x: Tensor, x_0: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None
) -> Tensor:
    adjacency = edge_index.adjacency
    x_0 = adjacency.targets_of(x_0) if adjacency.is_trimmed else x_0
    adjacency.nodes.check(x_0, "GCN2Conv's x_0")
    summed = _neighbours(conv, edge_index, x, edge_weight)(x)
    identity = torch.eye(conv.channels, dtype=conv.weight1.dtype, device=x.device)
    first = torch.lerp(identity, conv.weight1.t(), conv.beta)
    if conv.weight2 is None:
        return project_sum([torch.lerp(summed, x_0.to(summed.dtype), conv.alpha)], [first], None)
    second = torch.lerp(identity, conv.weight2.t(), conv.beta)
    return project_sum([summed, x_0], [(1 - conv.alpha) * first, conv.alpha * second], None)


def appnp(
    conv: Any, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None
) -> Tensor:
    adjacency, drops = edge_index.adjacency, conv.training and conv.dropout > 0
    ones = x.new_ones(adjacency.num_edges, dtype=sum_dtype(x.dtype)) if drops else None
    if edge_weight is None and not isinstance(adjacency, Hop):  # A hop takes only its own.
        edge_weight = ones
    neighbours, out = _neighbours(conv, edge_index, x, edge_weight), x
    terms = neighbours.terms() if drops else None
    if terms is not None and terms.values is None:
        terms = terms._replace(values=ones)
    for _ in range(conv.K):
        if terms is not None:  # As in PyG, an edge that is dropped stays dropped.
            terms = _drop_edges(terms, edge_index, conv.dropout)
        summed = neighbours(out) if terms is None else adjacency.product(terms)(out)
        out = torch.lerp(summed, adjacency.targets_of(x), conv.alpha)
    return out


def sg(conv: Any, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None) -> Tensor:
    neighbours = gcn_sum(edge_index, x, edge_weight, improved=False, self_loops=conv.add_self_loops)

    def spread() -> Tensor:
        out = x.view_as(x)  # Not the features themselves, whose first sum need not be kept too.
        for _ in range(conv.K):
            out = neighbours(out)
        return out

    kept, key = edge_index.adjacency.cache, ("sg", conv.K, conv.add_self_loops)
    summed = kept.get(key, [edge_weight, x], spread) if neighbours.is_constant(x) else spread()
    return project_sum([summed], [weight_of(conv.lin, x)], conv.lin.bias)


def lg(conv: Any, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None) -> Tensor:
    neighbours = _neighbours(conv, edge_index, x, edge_weight)
    return neighbours(x).clone() if neighbours.is_constant(x) else neighbours(x)


def _neighbours(conv: Any, edges: ShardEdges, x: Tensor, weight: Tensor | None) -> NeighbourSum:
    if not conv.normalize:
        return plain_sum(edges, "sum", x, weight)
    self_loops = getattr(conv, "add_self_loops", False)
    return gcn_sum(edges, x, weight, improved=False, self_loops=self_loops)


def _drop_edges(terms: Terms, edges: ShardEdges, p: float) -> Terms:
    current, adjacency = current_pass(), edges.adjacency
    assert current is not None

    def dropped(weights: Tensor | None, ids: Tensor) -> Tensor | None:
        key = current.next_key()
        return None if weights is None else dropout(weights[:, None], ids, key, p)[:, 0]

    return terms._replace(
        values=dropped(terms.values, adjacency.edges.index),
        diagonal=dropped(terms.diagonal, adjacency.nodes.index),
    )
