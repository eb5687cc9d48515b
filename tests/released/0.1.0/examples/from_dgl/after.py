"""GraphSAGE on sampled batches."""

import sys
import tempfile

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

import halograph as hg

torch.manual_seed(0)
y = torch.arange(600) % 3
x = F.one_hot(y, 8) + torch.randn(600, 8)
source = torch.randint(600, (3000,))
target = (source + 3 * torch.randint(200, (3000,))) % 600  # Of the same class.
is_train = torch.arange(600) < 300


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = SAGEConv(8, 16), SAGEConv(16, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def train(graph):
    model = hg.parallelize(Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    options = {"input_nodes": "train", "batch_size": 100, "shuffle": True}
    loader = hg.NeighborLoader(graph, num_neighbors=[5, 5], **options)
    for _ in range(10):
        for batch in loader:
            optimizer.zero_grad()
            out, seeds = model(batch.x, batch.edge_index), slice(batch.batch_size)
            loss = hg.mean(F.cross_entropy(out[seeds], batch.y[seeds], reduction="none"))
            loss.backward()
            optimizer.step()
    shard = hg.Shard(graph)
    is_right = model(shard.x, shard.edge_index).argmax(1) == shard.y
    return loss.item(), hg.mean(is_right[shard.test_mask]).item()


with tempfile.TemporaryDirectory() as folder:
    graph = hg.build(folder, torch.stack([source, target]), x=x, y=y, split=2 * ~is_train)
    loss, accuracy = hg.launch(train, graph, workers=int(sys.argv[1]) if sys.argv[1:] else None)
print(f"loss {loss:.6f}, accuracy {accuracy:.3f}")
