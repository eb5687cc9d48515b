"""DGL in one process, with 32-bit ids and its sparse formats made beforehand."""

from functools import partial

import dgl
import torch
import torch.nn.functional as F
from dgl.nn import GATConv, GraphConv, SAGEConv
from torch import Tensor, nn

from benchmarks.contenders.epoch import Epoch, count_classes, layer_sizes, read_nodes
from benchmarks.contenders.job import read

# Each model's layer, and the form of the graph that it runs on.
MODELS = {
    # The flag skips a search for isolated nodes in every call.
    "gcn": (partial(GraphConv, allow_zero_in_degree=True), "looped-csr"),
    "sage": (partial(SAGEConv, aggregator_type="mean"), "csr"),
    "gat": (partial(GATConv, allow_zero_in_degree=True), "looped-csr"),
}


class Dgl(Epoch):
    def __init__(
        self,
        inputs: dict,
        device: str,
        model: str,
        layers: int,
        width: int,
        dropout: float,
        heads: int = 1,
    ) -> None:
        conv, form = MODELS[model]
        self.x, self.train, self.y = read_nodes(inputs, device)
        indptr, indices = read(inputs[form], "indptr", "indices")
        # Only attention has data on the edges, which needs their ids.
        edge_ids = torch.arange(len(indices) if model == "gat" else 0, dtype=indices.dtype)
        graph = dgl.graph(("csc", (indptr, indices, edge_ids)), num_nodes=len(self.x))
        # One format for each pass. COO would only take memory, but attention needs it.
        self.graph = graph.to(device).formats(["csc", "csr", *["coo"] * (model == "gat")])
        self.graph.create_formats_()
        sizes = layer_sizes(self.x.shape[1], width, count_classes(inputs), layers)
        if model == "gat":
            sizes = [*((n, out // heads, heads) for n, out in sizes[:-1]), (*sizes[-1], 1)]
        self.activation = F.elu if model == "gat" else F.relu
        self.model = nn.ModuleList(conv(*size) for size in sizes).to(device)
        self.dropout = dropout

    def loss(self) -> Tensor:
        x = self.x
        for conv in self.model[:-1]:
            x = F.dropout(
                self.activation(conv(self.graph, x).flatten(1), inplace=True), self.dropout
            )
        return F.cross_entropy(self.model[-1](self.graph, x).flatten(1)[self.train], self.y)
