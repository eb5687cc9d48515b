"""A built-in model's layer that has no kernel: its own forward, on the rows as spread tensors."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from halograph.sampling.hop import Hop
from halograph.sampling.spread_batch import spread_edges
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.edges import edges_of
from halograph.spread.gathers import Gathers
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Spread


def through_spread(
    conv: nn.Module, adjacency: Adjacency, of_nodes: Sequence[Tensor], of_edges: Sequence[Tensor]
) -> Tensor:
    """Collective: [adjacency.nodes, width], from plain local rows of its inputs and its edges."""
    if isinstance(adjacency, Hop):  # PyG gives a row for each source.
        inputs = len(adjacency.inputs)
        edges = spread_edges(Hop(adjacency.sample, adjacency.number, inputs, inputs))
    else:
        assert isinstance(adjacency, ShardAdjacency)
        edges = adjacency.cache.get("spread", [], partial(edges_of, adjacency, Gathers()))
    nodes = edges.rows.nodes
    out = conv(
        *(Spread(x, nodes) for x in of_nodes), edges, *(Spread(x, edges.rows) for x in of_edges)
    )
    return local_rows(out, nodes)[: len(adjacency.nodes)]
