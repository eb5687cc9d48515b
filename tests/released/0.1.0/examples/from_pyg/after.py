"""A GCN on the whole graph."""

import sys
import tempfile

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

import halograph as hg

torch.manual_seed(0)
y = torch.arange(600) % 3
x = F.one_hot(y, 8) + torch.randn(600, 8)
source = torch.randint(600, (3000,))
target = (source + 3 * torch.randint(200, (3000,))) % 600  # Of the same class.
is_train = torch.arange(600) < 300
data = Data(x, torch.stack([source, target]), y=y, train_mask=is_train, test_mask=~is_train)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(8, 16), GCNConv(16, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def train(graph):
    data = hg.Shard(graph)
    torch.manual_seed(0)
    model = hg.parallelize(Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        out, mask = model(data.x, data.edge_index), data.train_mask
        loss = hg.mean(F.cross_entropy(out[mask], data.y[mask], reduction="none"))
        loss.backward()
        optimizer.step()
    is_right = model(data.x, data.edge_index).argmax(1) == data.y
    return loss.item(), hg.mean(is_right[data.test_mask]).item()


with tempfile.TemporaryDirectory() as folder:
    workers = int(sys.argv[1]) if sys.argv[1:] else None
    loss, accuracy = hg.launch(train, hg.build(folder, data), workers=workers)
print(f"loss {loss:.6f}, accuracy {accuracy:.3f}")
