"""GraphSAGE on sampled batches."""

import dgl
import torch
import torch.nn.functional as F
from dgl.nn import SAGEConv

torch.manual_seed(0)
y = torch.arange(600) % 3
x = F.one_hot(y, 8) + torch.randn(600, 8)
source = torch.randint(600, (3000,))
target = (source + 3 * torch.randint(200, (3000,))) % 600  # Of the same class.
is_train = torch.arange(600) < 300


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = SAGEConv(8, 16, "mean"), SAGEConv(16, 3, "mean")

    def forward(self, blocks, x):
        return self.second(blocks[1], self.first(blocks[0], x).relu())


def train(graph):
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    sampler, seeds = dgl.dataloading.NeighborSampler([5, 5]), is_train.nonzero()[:, 0]
    loader = dgl.dataloading.DataLoader(graph, seeds, sampler, batch_size=100, shuffle=True)
    for _ in range(10):
        for inputs, outputs, blocks in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(blocks, x[inputs]), y[outputs])
            loss.backward()
            optimizer.step()
    is_right = model([graph, graph], x).argmax(1) == y
    return loss.item(), is_right[~is_train].float().mean().item()


loss, accuracy = train(dgl.graph((source, target), num_nodes=600))
print(f"loss {loss:.6f}, accuracy {accuracy:.3f}")
