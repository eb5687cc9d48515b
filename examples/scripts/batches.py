"""Training on sampled batches, and inferring for all nodes one layer at a time."""

import argparse
import copy

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import SAGEConv

import halograph as hg
from halograph import NeighborLoader

parser = argparse.ArgumentParser()
parser.add_argument("--neighbors", type=int, default=4, help="-1 takes all, and in order")
args = parser.parse_args()

data = citations()
data = hg.distribute(data)
loader = NeighborLoader(
    data,
    num_neighbors=[args.neighbors] * 2,
    input_nodes=data.train_mask,
    batch_size=32,
    shuffle=args.neighbors > 0,
    num_workers=0,
)
all_nodes = NeighborLoader(copy.copy(data), num_neighbors=[-1], batch_size=128)
del all_nodes.data.x, all_nodes.data.y
all_nodes.data.num_nodes = data.num_nodes


class Net(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.convs = torch.nn.ModuleList([SAGEConv(features, 16), SAGEConv(16, 3)])

    def forward(self, x, edge_index):
        return self.convs[1](self.convs[0](x, edge_index).relu_(), edge_index)

    @torch.no_grad()
    def inference(self, x, loader):
        for conv in self.convs:
            parts = [conv(x[b.n_id], b.edge_index)[: b.batch_size].cpu() for b in loader]
            x = torch.cat(parts) if conv is self.convs[-1] else torch.cat(parts).relu()
        return x


model = Net(data.num_features)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(3):
    total = seeds = 0
    for batch in loader:
        optimizer.zero_grad()
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        loss = F.cross_entropy(out, batch.y[: batch.batch_size])
        loss.backward()
        optimizer.step()
        total, seeds = total + loss.item() * batch.batch_size, seeds + batch.batch_size
    is_right = model.inference(data.x, all_nodes).argmax(dim=-1) == data.y
    accuracy = is_right[data.test_mask].float().mean()
    print(f"{seeds} seeds, loss {total / seeds:.4f}, accuracy {accuracy:.3f}")
