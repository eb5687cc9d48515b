"""Embeddings without labels, by Deep Graph Infomax, and a linear classifier on them."""

import torch
from citations import citations
from torch_geometric.nn import DeepGraphInfomax, GCNConv

import halograph as hg

data = citations()
data = hg.distribute(data)


class Encoder(torch.nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.conv, self.activation = GCNConv(features, width), torch.nn.PReLU(width)

    def forward(self, x, edge_index):
        return self.activation(self.conv(x, edge_index))


def summary(z, *_):
    return z.mean(dim=0).sigmoid()


def shuffled(x, edge_index):
    return x[torch.randperm(x.size(0), device=x.device)], edge_index


model = DeepGraphInfomax(32, Encoder(data.num_features, 32), summary, shuffled)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(10):
    optimizer.zero_grad()
    loss = model.loss(*model(data.x, data.edge_index))
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")

z = model.eval()(data.x, data.edge_index)[0]
train, test = data.train_mask, data.test_mask
print(f"accuracy {model.test(z[train], data.y[train], z[test], data.y[test]):.4f}")
