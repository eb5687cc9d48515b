"""What `halograph train` does on Cora by default: each epoch a step and a validation."""

import sys

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch_geometric.nn import GCN

nodes = pq.read_table(f"{sys.argv[1]}/nodes.parquet")
x = torch.tensor(nodes["features"].combine_chunks().flatten().to_numpy()).view(len(nodes), -1)
y, split = torch.tensor(nodes["label"].to_numpy()), nodes["split"].to_numpy()
train, valid = (torch.tensor(split == name) for name in ("train", "valid"))
edges = torch.tensor(np.loadtxt(f"{sys.argv[1]}/edges.csv", int, delimiter=",", skiprows=1).T)
model = GCN(x.size(1), 64, 2, 7, dropout=0.5, cached=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
for _ in range(200):
    optimizer.zero_grad()
    F.cross_entropy(model.train()(x, edges)[train], y[train]).backward()
    optimizer.step()
    with torch.no_grad():
        accuracy = (model.eval()(x, edges)[valid].argmax(1) == y[valid]).float().mean().item()
assert accuracy > 0.7
