"""A graph autoencoder, whose loss and scores are PyG's own methods."""

import torch
from citations import citations
from torch_geometric import seed_everything
from torch_geometric.nn import GAE, GCN
from torch_geometric.transforms import RandomLinkSplit

import halograph as hg

seed_everything(0)
split = RandomLinkSplit(is_undirected=True, split_labels=True, add_negative_train_samples=False)
data, _, test = split(citations())
data = hg.distribute(data)

model = GAE(GCN(data.num_features, 32, num_layers=2, out_channels=16))
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(10):
    optimizer.zero_grad()
    loss = model.recon_loss(model.encode(data.x, data.edge_index), data.pos_edge_label_index)
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        z = model.encode(data.x, data.edge_index)
        auc, precision = model.test(z, test.pos_edge_label_index, test.neg_edge_label_index)
    print(f"loss {loss:.4f}, AUC {auc:.4f}, average precision {precision:.4f}")
