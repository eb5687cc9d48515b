"""DGL's two samplers, alone and under sage. Only GraphBolt takes 32-bit ids."""

import dgl
import dgl.graphbolt as gb
import torch
import torch.nn.functional as F
from dgl.nn import SAGEConv
from torch import Tensor, nn

from benchmarks.contenders.batches import BATCH_SIZE, DROPOUT, NUM_NEIGHBORS, WIDTH, seeds
from benchmarks.contenders.epoch import LEARNING_RATE, count_classes, layer_sizes
from benchmarks.contenders.job import Job, read

FANOUTS = NUM_NEIGHBORS[::-1]  # DGL lists them from the input inwards.


class Sampling(Job):
    def __init__(self, inputs: dict, device: str, batches: int | None, graphbolt: bool) -> None:
        indptr, indices = read(inputs["csr"], "indptr", "indices")
        nodes, self.graphbolt = seeds(inputs, batches), graphbolt
        if graphbolt:
            graph = gb.fused_csc_sampling_graph(indptr, indices)
            items = gb.ItemSampler(gb.ItemSet(nodes.int(), names="seeds"), BATCH_SIZE, shuffle=True)
            self.loader = gb.DataLoader(items.sample_neighbor(graph, FANOUTS))
            return
        arrays = (indptr.long(), indices.long(), torch.empty(0, dtype=torch.int64))
        graph = dgl.graph(("csc", arrays), num_nodes=len(indptr) - 1).formats("csc")
        sampler = dgl.dataloading.NeighborSampler(FANOUTS)
        self.loader = dgl.dataloading.DataLoader(
            graph, nodes, sampler, batch_size=BATCH_SIZE, shuffle=True
        )

    def step(self) -> None:
        for _ in self.loader:
            pass


class Sage(Sampling):
    def __init__(self, inputs: dict, device: str, batches: int | None, graphbolt: bool) -> None:
        super().__init__(inputs, device, batches, graphbolt)
        self.x, self.y = read(inputs["graph"], "x", "y")
        sizes = layer_sizes(self.x.shape[1], WIDTH, count_classes(inputs), len(FANOUTS))
        self.convs = nn.ModuleList(SAGEConv(*size, "mean") for size in sizes)
        self.optimizer = torch.optim.Adam(self.convs.parameters(), lr=LEARNING_RATE)

    def step(self) -> Tensor:
        losses = []
        for batch in self.loader:
            if self.graphbolt:
                batch = (batch.input_nodes, batch.seeds, batch.blocks)
            sources, targets, blocks = batch
            x = self.x.index_select(0, sources)
            for conv, block in zip(self.convs[:-1], blocks, strict=False):
                x = F.dropout(F.relu(conv(block, x), inplace=True), DROPOUT)
            loss = F.cross_entropy(self.convs[-1](blocks[-1], x), self.y[targets])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()
