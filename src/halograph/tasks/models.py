"""The built-in node models. Their weights load in PyG's `GCN` and `GraphSAGE`."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, SAGEConv

from halograph.kernels.dropout import relu_dropout_
from halograph.nn.passes import current_pass
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.shard import Shard

MODELS = {"gcn": GCNConv, "sage": SAGEConv}


class NodeModel(nn.Module):
    """Graph layers with ReLU and dropout between them. It must be parallelized."""

    def __init__(self, convs: list[nn.Module], dropout: float, input_dropout: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.dropout, self.input_dropout = dropout, input_dropout

    def forward(self, shard: Shard, mask: Tensor | None = None) -> Tensor:
        """[nodes, outputs], or only the rows in `mask` [nodes], for less work."""
        *hidden, last = self.convs
        weights = [shard.edge_weight] if isinstance(last, GCNConv) else []
        x = shard.x.to(next(self.parameters()).dtype)
        if self.training and self.input_dropout:
            x = F.dropout(x, self.input_dropout)
        for conv in hidden:
            x = self._activate(conv(x, shard.edge_index, *weights), shard)
        if mask is None:
            return last(x, shard.edge_index, *weights)
        adjacency = shard._adjacency
        rows = adjacency.kept.get("rows", [mask], lambda: mask.nonzero().flatten())
        return last(x, ShardEdges(adjacency, targets=mask), *weights).index_select(0, rows)

    def _activate(self, x: Tensor, shard: Shard) -> Tensor:
        if not (self.training and self.dropout):
            return x.relu_()
        current = current_pass()
        assert current is not None
        return relu_dropout_(x, shard.n_id, current.next_key(), self.dropout)


def make_model(
    name: str,
    *,
    in_channels: int,
    hidden_channels: int,
    out_channels: int,
    num_layers: int,
    dropout: float,
    input_dropout: float,
) -> NodeModel:
    widths = [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]
    return NodeModel([MODELS[name](*pair) for pair in pairwise(widths)], dropout, input_dropout)
