"""Features, degrees and edge weights that are worked out once, outside the model."""

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from citations import citations
from torch_geometric.nn import GCN2Conv, Linear
from torch_geometric.utils import degree

import halograph as hg

data = citations()
data = hg.distribute(data)
data.x = (data.x - data.x.mean(0)) / data.x.std(0)
data = T.Compose([T.SIGN(2), T.GCNNorm()])(data)
degrees = degree(data.edge_index[0], data.num_nodes).log().unsqueeze(-1)
x = torch.cat([data.x, data.x1, data.x2, degrees], dim=1)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Linear(-1, 16), Linear(16, 3)
        layers = (GCN2Conv(16, 0.1, 0.5, layer, normalize=False) for layer in (1, 2, 3))
        self.convs = torch.nn.ModuleList(layers)

    def forward(self, x, edge_index, edge_weight):
        x = x_0 = self.first(x).relu()
        for conv in self.convs:
            x = conv(x, x_0, edge_index, edge_weight).relu()
        return self.last(x)


model = Net()
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    optimizer.zero_grad()
    out = model(x, data.edge_index, data.edge_weight)
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    optimizer.step()
    accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean()
    print(f"loss {loss:.4f}, accuracy {accuracy:.3f}")
