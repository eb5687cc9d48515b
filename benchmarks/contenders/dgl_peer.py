"""DGL in one process: on the whole graph, and on the batches of its two samplers."""

from functools import partial

import dgl
import dgl.graphbolt as gb
import torch
import torch.nn.functional as F
from dgl.nn import GATConv, GraphConv, SAGEConv
from torch import Tensor, nn

from benchmarks.contenders import training
from benchmarks.contenders.job import Job
from benchmarks.contenders.training import Epoch, count_classes, layer_sizes, read, read_nodes

FANOUTS = training.NUM_NEIGHBORS[::-1]  # DGL lists them from the input inwards.
# Each model's layer, and the form of the graph that it runs on.
MODELS = {
    # The flag skips a search for isolated nodes in every call.
    "gcn": (partial(GraphConv, allow_zero_in_degree=True), "looped-csr"),
    "sage": (partial(SAGEConv, aggregator_type="mean"), "csr"),
    "gat": (partial(GATConv, allow_zero_in_degree=True), "looped-csr"),
}


class Dgl(Epoch):
    """With 32-bit ids, and its sparse formats made beforehand."""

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


class Sampling(Job):
    """Only GraphBolt takes 32-bit ids."""

    def __init__(self, inputs: dict, device: str, batches: int | None, graphbolt: bool) -> None:
        indptr, indices = read(inputs["csr"], "indptr", "indices")
        nodes, self.graphbolt = training.seeds(inputs, batches), graphbolt
        if graphbolt:
            graph = gb.fused_csc_sampling_graph(indptr, indices)
            items = gb.ItemSampler(
                gb.ItemSet(nodes.int(), names="seeds"), training.BATCH_SIZE, shuffle=True
            )
            self.loader = gb.DataLoader(items.sample_neighbor(graph, FANOUTS))
            return
        arrays = (indptr.long(), indices.long(), torch.empty(0, dtype=torch.int64))
        graph = dgl.graph(("csc", arrays), num_nodes=len(indptr) - 1).formats("csc")
        sampler = dgl.dataloading.NeighborSampler(FANOUTS)
        self.loader = dgl.dataloading.DataLoader(
            graph, nodes, sampler, batch_size=training.BATCH_SIZE, shuffle=True
        )

    def step(self) -> None:
        for _ in self.loader:
            pass


class Sage(Sampling):
    def __init__(self, inputs: dict, device: str, batches: int | None, graphbolt: bool) -> None:
        super().__init__(inputs, device, batches, graphbolt)
        self.x, self.y = read(inputs["graph"], "x", "y")
        sizes = layer_sizes(self.x.shape[1], training.WIDTH, count_classes(inputs), len(FANOUTS))
        self.convs = nn.ModuleList(SAGEConv(*size, "mean") for size in sizes)
        self.optimizer = torch.optim.Adam(self.convs.parameters(), lr=training.LEARNING_RATE)

    def step(self) -> Tensor:
        losses = []
        for batch in self.loader:
            if self.graphbolt:
                batch = (batch.input_nodes, batch.seeds, batch.blocks)
            sources, targets, blocks = batch
            x = self.x.index_select(0, sources)
            for conv, block in zip(self.convs[:-1], blocks, strict=False):
                x = F.dropout(F.relu(conv(block, x), inplace=True), training.DROPOUT)
            loss = F.cross_entropy(self.convs[-1](blocks[-1], x), self.y[targets])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()
