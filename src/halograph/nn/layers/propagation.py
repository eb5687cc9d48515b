"""Layers that spread rows under GCN's normalisation: GCN2Conv, APPNP, SGConv and LGConv."""

from collections.abc import Callable, Iterator
from itertools import repeat

import torch
from torch import Tensor
from torch_geometric.nn import APPNP, GCN2Conv, LGConv, MessagePassing, SGConv

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.dense import project_sum
from halograph.kernels.ops.dropout import dropout
from halograph.kernels.ops.product import Terms
from halograph.nn.layers.linear import weight_of
from halograph.nn.neighbours import NeighbourSum, gcn_sum, plain_sum
from halograph.sampling.hop import Hop
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.keys import next_key

# In a batch: from the own rows before a step, to all that it reads, its edges and their weights.
NextHop = Callable[[Tensor], tuple[Tensor, ShardEdges, Tensor | None]]


def gcn2(
    conv: GCN2Conv,
    x: Tensor,
    x_0: Tensor,
    edge_index: ShardEdges,
    edge_weight: Tensor | None = None,
) -> Tensor:
    adjacency = edge_index.adjacency
    x_0 = adjacency.targets_of(x_0) if adjacency.is_trimmed else x_0
    summed = _neighbours(conv, edge_index, x, edge_weight)(x)
    identity = torch.eye(conv.channels, dtype=conv.weight1.dtype, device=x.device)
    first = torch.lerp(identity, conv.weight1.t(), conv.beta)
    if conv.weight2 is None:
        return project_sum([torch.lerp(summed, x_0.to(summed.dtype), conv.alpha)], [first], None)
    second = torch.lerp(identity, conv.weight2.t(), conv.beta)
    return project_sum([summed, x_0], [(1 - conv.alpha) * first, conv.alpha * second], None)


def appnp(
    conv: APPNP, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None
) -> Tensor:
    out = x
    for summed in _appnp_sums(conv, edge_index, x, edge_weight):
        out = torch.lerp(summed(out), edge_index.adjacency.targets_of(x), conv.alpha)
    return out


def appnp_on_hops(conv: APPNP, x: Tensor, next_hop: NextHop) -> Tensor:
    out = x
    for _ in range(conv.K):
        out, edges, weight = next_hop(out)
        summed = next(_appnp_sums(conv, edges, out, weight))
        out = torch.lerp(summed(out), x, conv.alpha)
    return out


def _appnp_sums(
    conv: APPNP, edges: ShardEdges, x: Tensor, weight: Tensor | None
) -> Iterator[Callable[[Tensor], Tensor]]:
    """The sum of each step. As in PyG, an edge that is dropped stays dropped."""
    if not (conv.training and conv.dropout > 0):
        yield from repeat(_neighbours(conv, edges, x, weight), conv.K)
        return
    ones = x.new_ones(edges.adjacency.num_edges, dtype=sum_dtype(x.dtype))
    if weight is None and not isinstance(edges.adjacency, Hop):  # A hop takes only its own.
        weight = ones
    terms = _neighbours(conv, edges, x, weight).terms()
    terms = terms._replace(values=ones) if terms.values is None else terms
    for _ in range(conv.K):
        terms = _drop_edges(terms, edges, conv.dropout)
        yield edges.adjacency.product(terms)


def sg(
    conv: SGConv, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None
) -> Tensor:
    neighbours = gcn_sum(edge_index, x, edge_weight, improved=False, self_loops=conv.add_self_loops)

    def spread() -> Tensor:
        out = x.view_as(x)  # Not the features themselves, whose first sum need not be kept too.
        for _ in range(conv.K):
            out = neighbours(out)
        return out

    cache, key = edge_index.adjacency.cache, ("sg", conv.K, conv.add_self_loops)
    summed = cache.get(key, [edge_weight, x], spread) if neighbours.is_constant(x) else spread()
    return project_sum([summed], [weight_of(conv.lin, x)], conv.lin.bias)


def sg_on_hops(conv: SGConv, x: Tensor, next_hop: NextHop) -> Tensor:
    for _ in range(conv.K):
        x, edges, weight = next_hop(x)
        x = gcn_sum(edges, x, weight, improved=False, self_loops=conv.add_self_loops)(x)
    return conv.lin(x)


def lg(
    conv: LGConv, x: Tensor, edge_index: ShardEdges, edge_weight: Tensor | None = None
) -> Tensor:
    neighbours = _neighbours(conv, edge_index, x, edge_weight)
    return neighbours(x).clone() if neighbours.is_constant(x) else neighbours(x)


def _neighbours(
    conv: MessagePassing, edges: ShardEdges, x: Tensor, weight: Tensor | None
) -> NeighbourSum:
    if not conv.normalize:
        return plain_sum(edges, "sum", x, weight)
    self_loops = getattr(conv, "add_self_loops", False)
    return gcn_sum(edges, x, weight, improved=False, self_loops=self_loops)


def _drop_edges(terms: Terms, edges: ShardEdges, p: float) -> Terms:
    adjacency = edges.adjacency

    def dropped(weights: Tensor | None, ids: Tensor) -> Tensor | None:
        key = next_key()
        return None if weights is None else dropout(weights[:, None], ids, key, p)[:, 0]

    return terms._replace(
        values=dropped(terms.values, adjacency.edges.index),
        diagonal=dropped(terms.diagonal, adjacency.nodes.index),
    )
