"""Attention, with a loss that gives the rare class as much weight as the others."""

import argparse

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import GAT

import halograph as hg

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.3)
args = parser.parse_args()

data = citations()
data = hg.distribute(data)
weight = 1 / torch.bincount(data.y[data.train_mask])
labels = data.y.clone()
labels[~data.train_mask] = -1

model = GAT(data.num_features, 16, 2, out_channels=3, heads=2, dropout=args.dropout)
model = hg.parallelize(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    loss = F.cross_entropy(out, labels, weight, ignore_index=-1, label_smoothing=0.1)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    print(f"loss {loss.item():.4f}, gradient {norm:.4f}")

predicted = model.eval()(data.x, data.edge_index).argmax(1)
for label in range(3):
    among = data.test_mask & (data.y == label)
    print(f"recall of class {label}: {(predicted[among] == label).float().mean():.3f}")
