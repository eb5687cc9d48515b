"""Every node attends to all others, in linear time, beside a layer over its neighbours."""

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import GraphNorm, SAGEConv, global_mean_pool

import halograph as hg

data = citations()
data = hg.distribute(data)


class Net(torch.nn.Module):
    def __init__(self, features, heads=2, width=8):
        super().__init__()
        self.heads, self.width = heads, width
        self.attention = torch.nn.Linear(features, 3 * heads * width)
        self.conv, self.norm = SAGEConv(features, width), GraphNorm(width)
        self.last = torch.nn.Linear(width, 3)

    def forward(self, x, edge_index):
        query, key, value = self.attention(x).view(x.size(0), self.heads, -1).chunk(3, dim=-1)
        query, key = query.softmax(dim=-1), key.softmax(dim=0)
        context = torch.einsum("nhk,nhv->hkv", key, value)
        everywhere = torch.einsum("nhk,hkv->nhv", query, context).mean(dim=1)
        nearby = self.norm(self.conv(x, edge_index)).relu()
        return self.last(nearby + everywhere - global_mean_pool(nearby, None))


model = Net(data.num_features)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    optimizer.step()
    accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean()
    print(f"loss {loss:.4f}, accuracy {accuracy:.3f}")
