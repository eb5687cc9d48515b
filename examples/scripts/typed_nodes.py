"""Classifying users by what they buy, with a model that `to_hetero` copies for each relation."""

import torch
import torch.nn.functional as F
from shopping import shopping
from torch_geometric import seed_everything
from torch_geometric.nn import GATConv, Linear, SAGEConv, to_hetero
from torch_geometric.transforms import ToUndirected

import halograph as hg

seed_everything(0)
data = ToUndirected()(shopping())
data["user"].x = torch.ones(data["user"].num_nodes, 1)
data = hg.distribute(data)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = SAGEConv((-1, -1), 16), torch.nn.BatchNorm1d(16)
        self.second, self.skip = GATConv((-1, -1), 3, add_self_loops=False), Linear(-1, 3)

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index)).relu()
        return self.second(x, edge_index) + self.skip(x)


model = to_hetero(Net(), data.metadata(), aggr="sum")
model = hg.parallelize(model)
with torch.no_grad():  # Gives the lazy weights their shapes.
    model(data.x_dict, data.edge_index_dict)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=0.001)
users = data["user"]
for _ in range(10):
    model.train()
    optimizer.zero_grad()
    out = model(data.x_dict, data.edge_index_dict)["user"]
    loss = F.cross_entropy(out[users.train_mask], users.y[users.train_mask])
    loss.backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        is_right = model(data.x_dict, data.edge_index_dict)["user"].argmax(-1) == users.y
    print(f"loss {loss:.4f}, accuracy {is_right[users.test_mask].float().mean():.4f}")
