"""A model as a user of PyG writes it."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, SAGEConv

CONVS = {"gcn": GCNConv, "sage": SAGEConv}


class PygModel(nn.Module):
    def __init__(self, model: str, sizes: list[tuple[int, int]], dropout: float, **options) -> None:
        super().__init__()
        self.convs = nn.ModuleList(CONVS[model](*size, **options) for size in sizes)
        self.dropout = dropout

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.dropout(F.relu(conv(x, edge_index)), self.dropout, self.training)
        return self.convs[-1](x, edge_index)
