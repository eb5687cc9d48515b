"""A model as a user of PyG writes it."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

CONVS = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}


class PygModel(nn.Module):
    def __init__(
        self, model: str, sizes: list[tuple[int, int]], dropout: float, heads: int = 1, **options
    ) -> None:
        super().__init__()
        if model == "gat":  # The heads share the width, and the output has one.
            sizes = [*((n, out // heads, heads) for n, out in sizes[:-1]), sizes[-1]]
        self.activation = F.elu if model == "gat" else F.relu
        self.convs = nn.ModuleList(CONVS[model](*size, **options) for size in sizes)
        self.dropout = dropout

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.dropout(self.activation(conv(x, edge_index)), self.dropout, self.training)
        return self.convs[-1](x, edge_index)
