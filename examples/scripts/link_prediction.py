"""Predicting held-out edges, with new negatives in each epoch."""

import torch
import torch.nn.functional as F
from citations import citations
from sklearn.metrics import roc_auc_score
from torch_geometric import seed_everything
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import negative_sampling

import halograph as hg

seed_everything(0)
data = citations()
data = hg.distribute(data)
split = RandomLinkSplit(0.1, 0.2, is_undirected=True, add_negative_train_samples=False)
train, _, test = split(data)


class Net(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first, self.second = GCNConv(features, 32), GCNConv(32, 16)

    def encode(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def decode(self, z, pairs):
        return (z[pairs[0]] * z[pairs[1]]).sum(dim=-1)


model = Net(data.num_features)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(10):
    optimizer.zero_grad()
    count = train.edge_label.size(0)
    negatives = negative_sampling(train.edge_index, train.num_nodes, count)
    pairs = torch.cat([train.edge_label_index, negatives], dim=-1)
    labels = torch.cat([train.edge_label, train.edge_label.new_zeros(negatives.size(1))])
    scores = model.decode(model.encode(train.x, train.edge_index), pairs).view(-1)
    loss = F.binary_cross_entropy_with_logits(scores, labels)
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.4f}")

with torch.no_grad():
    scores = model.decode(model.encode(test.x, test.edge_index), test.edge_label_index)
print(f"AUC {roc_auc_score(test.edge_label.cpu().numpy(), scores.sigmoid().cpu().numpy()):.4f}")
