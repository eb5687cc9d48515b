"""A GCN with batch norm, on a split that is given as lists of nodes."""

import argparse

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import GCNConv

import halograph as hg

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.5)
args = parser.parse_args()

data = citations()
data = hg.distribute(data)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
data = data.to(device)
train_idx, test_idx = torch.randperm(data.num_nodes).to(device).split([200, 100])


class Net(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.first, self.second = GCNConv(features, 16, cached=True), GCNConv(16, classes)
        self.norm = torch.nn.BatchNorm1d(16)

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index)).relu()
        x = F.dropout(x, args.dropout, self.training)
        return self.second(x, edge_index).log_softmax(dim=-1)


model = Net(data.num_features, int(data.y.max()) + 1).to(device)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=5e-4)
for epoch in range(1, 11):
    model.train()
    optimizer.zero_grad()
    loss = F.nll_loss(model(data.x, data.edge_index)[train_idx], data.y[train_idx])
    loss.backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        predicted = model(data.x, data.edge_index).argmax(dim=-1)
    correct = int((predicted[test_idx] == data.y[test_idx]).sum())
    print(f"epoch {epoch:2d}, loss {loss:.4f}, accuracy {correct / test_idx.size(0):.3f}")
