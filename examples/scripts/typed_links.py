"""Predicting purchases with HGT. Users have no features, so each learns a vector."""

import torch
import torch.nn.functional as F
from shopping import shopping
from sklearn.metrics import roc_auc_score
from torch_geometric import seed_everything
from torch_geometric.nn import HGTConv
from torch_geometric.transforms import RandomLinkSplit, ToUndirected

import halograph as hg

seed_everything(0)
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")
split = RandomLinkSplit(0, 0.2, edge_types=BUYS, rev_edge_types=BOUGHT)
data, _, test = split(ToUndirected()(shopping()))
data = hg.distribute(data)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(data["user"].num_nodes, 16)
        self.conv = HGTConv(-1, 16, data.metadata(), heads=2)

    def forward(self, graph, pairs):
        x = {"user": self.users(graph["user"].node_id), "item": graph["item"].x}
        z = self.conv(x, graph.edge_index_dict)
        return (z["user"][pairs[0]] * z["item"][pairs[1]]).sum(dim=-1)


model = Net()
model = hg.parallelize(model)
with torch.no_grad():  # Gives the lazy weights their shapes.
    model(data, data[BUYS].edge_label_index)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    scores = model(data, data[BUYS].edge_label_index)
    loss = F.binary_cross_entropy_with_logits(scores, data[BUYS].edge_label)
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.4f}")

with torch.no_grad():
    scores = model(data, test[BUYS].edge_label_index)
print(f"AUC {roc_auc_score(test[BUYS].edge_label.numpy(), scores.cpu().numpy()):.4f}")
