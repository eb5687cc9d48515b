"""A trainable vector for each node in place of features, and a layer of the script's own."""

import torch
import torch.nn.functional as F
from citations import citations
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import add_self_loops, degree

import halograph as hg

data = citations()
data = hg.distribute(data)


class Smooth(MessagePassing):
    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=x.size(0))
        source, target = edge_index
        scale = degree(target, x.size(0), dtype=x.dtype).pow(-0.5)
        return self.propagate(edge_index, x=x, weight=scale[source] * scale[target])

    def message(self, x_j, weight):
        return weight.view(-1, 1) * x_j


class Net(torch.nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.embedding = torch.nn.Embedding(nodes, 8)
        self.smooth, self.last = Smooth(), torch.nn.Linear(8, 3)

    def forward(self, edge_index):
        x = self.smooth(self.embedding.weight, edge_index)
        return self.last(self.smooth(x, edge_index))


model = Net(data.num_nodes)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(10):
    optimizer.zero_grad()
    out = model(data.edge_index)
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss = loss + 1e-3 * model.embedding.weight.norm()
    loss.backward()
    optimizer.step()
    accuracy = (out.argmax(1) == data.y)[data.test_mask].float().mean()
    print(f"loss {loss:.4f}, accuracy {accuracy:.3f}")
