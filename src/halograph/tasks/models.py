"""The built-in node models. Their weights load in PyG's `GCN` and `GraphSAGE`."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, SAGEConv

from halograph.kernels.dropout import relu_dropout_
from halograph.kernels.take import take
from halograph.nn.passes import current_pass
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.shard import Shard

MODELS = {"gcn": GCNConv, "sage": SAGEConv}


class NodeModel(nn.Module):
    """Graph layers with ReLU and dropout between them. It must be parallelized."""

    def __init__(
        self,
        convs: list[nn.Module],
        dropout: float,
        input_dropout: float,
        autocast: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.dropout, self.input_dropout, self.autocast = dropout, input_dropout, autocast

    def forward(self, shard: Shard, mask: Tensor | None = None) -> Tensor:
        """[nodes, outputs], or only the rows in `mask` [nodes], for less work."""
        with torch.autocast(shard.x.device.type, self.autocast, enabled=self.autocast is not None):
            out = self._layers(shard, mask)
        return (out if mask is None else select(shard, out, mask)).to(shard.x.dtype)

    def _layers(self, shard: Shard, mask: Tensor | None) -> Tensor:
        *hidden, last = self.convs
        weights = [shard.edge_weight] if isinstance(last, GCNConv) else []
        x = F.dropout(shard.x, self.input_dropout, self.training) if self.input_dropout else shard.x
        for conv in hidden:
            x = self._activate(conv(x, shard.edge_index, *weights), shard)
        return last(x, ShardEdges(shard._adjacency, targets=mask), *weights)

    def _activate(self, x: Tensor, shard: Shard) -> Tensor:
        if not (self.training and self.dropout):
            return x.relu_()
        current = current_pass()
        assert current is not None
        return relu_dropout_(x, shard.n_id, current.next_key(), self.dropout)


def select(shard: Shard, rows: Tensor, mask: Tensor) -> Tensor:
    """rows[mask], without the wait for a GPU that counting the mask would take each time."""
    index = shard._adjacency.kept.get("index", [mask], lambda: mask.nonzero().flatten())
    return take(rows, index)


def make_model(
    name: str,
    *,
    in_channels: int,
    hidden_channels: int,
    out_channels: int,
    num_layers: int,
    dropout: float,
    input_dropout: float,
    autocast: torch.dtype | None = None,
) -> NodeModel:
    widths = [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]
    convs = [MODELS[name](*pair) for pair in pairwise(widths)]
    return NodeModel(convs, dropout, input_dropout, autocast)
