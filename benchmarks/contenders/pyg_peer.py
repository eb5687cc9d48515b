"""Plain PyG, with a CSR adjacency, with `edge_index`, and compiled."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from benchmarks.contenders.training import Epoch, count_classes, layer_sizes, read, read_nodes

CONVS = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}
# The adjacency is normalised, or given its loops, once and not in each step.
OPTIONS = {"gcn": {"cached": True}, "gat": {"add_self_loops": False}}


class PygModel(nn.Module):
    """As a user of PyG writes it."""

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


class Pyg(Epoch):
    def __init__(
        self, inputs: dict, device: str, model: str, layers: int, width: int, **rest
    ) -> None:
        self.x, self.train, self.y = read_nodes(inputs, device)
        csr = read(inputs["looped-csr" if model == "gat" else "csr"], "indptr", "indices")
        self.adjacency = self.connect(*(array.to(device).long() for array in csr))
        sizes = layer_sizes(self.x.shape[1], width, count_classes(inputs), layers)
        self.model = PygModel(model, sizes, **rest, **OPTIONS.get(model, {})).to(device)

    def connect(self, indptr: Tensor, indices: Tensor) -> Tensor:
        ones = torch.ones(len(indices), device=indices.device)
        shape = (len(self.x),) * 2
        return torch.sparse_csr_tensor(indptr, indices, ones, shape, device=ones.device)

    def loss(self) -> Tensor:
        return F.cross_entropy(self.model(self.x, self.adjacency)[self.train], self.y)


class PygEdgeIndex(Pyg):
    def connect(self, indptr: Tensor, indices: Tensor) -> Tensor:
        """Sorted by target, so that the messages to one node lie together."""
        return torch.stack([indices, torch.repeat_interleave(indptr.diff())])


class PygCompiled(PygEdgeIndex):
    """The first step compiles. torch.compile cannot trace a CSR tensor."""

    def load(self) -> None:
        super().load()
        torch.compiler.reset()  # Earlier rows would count towards the limit on recompiling.
        with torch.no_grad():  # Fills GCN's cache, whose making would break the traced graph.
            self.loss()
        self.loss = torch.compile(self.loss, dynamic=False)
