"""Layers as users write them. PyG needs to be able to import the module that defines one."""

import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import add_self_loops, degree, softmax


def mlp(inputs):
    return pyg.MLP([inputs, 7, 7], act="tanh")  # With a batch norm.


class Mesh(pyg.MessagePassing):
    """An edge network, then a node network that also takes `x` itself."""

    def __init__(self):
        super().__init__(aggr=["sum", "max"])
        self.edge_net, self.node_net = mlp(13), mlp(19)

    def forward(self, x, edge_index, edge_attr):
        edge_attr = self.edge_updater(edge_index, x=x, edge_attr=edge_attr)
        return self.propagate(edge_index, x=x, edge_attr=edge_attr, size=(len(x), len(x)))

    def edge_update(self, x_i, x_j, edge_attr):
        return self.edge_net(torch.cat([x_i, x_j, edge_attr], 1))

    def message(self, edge_attr):
        return edge_attr

    def update(self, summed, x):
        return self.node_net(torch.cat([x, summed], 1))


class Forces(pyg.MessagePassing):
    """Several node inputs, one of them integers and one with three dimensions."""

    def __init__(self):
        super().__init__(aggr="mean", node_dim=0)
        self.strength = torch.nn.Parameter(torch.randn(2))

    def forward(self, x, edge_index):
        position, kind = x[:, :4].reshape(-1, 2, 2), (x[:, 4] > 0).long()
        return self.propagate(edge_index, position=position, kind=kind).flatten(1)

    def message(self, position_i, position_j, kind_j):
        return (position_j - position_i).tanh() * self.strength[kind_j, None, None]


class OwnAttention(pyg.MessagePassing):
    """Adds its own loops, and takes its own softmax."""

    def __init__(self):
        super().__init__()
        self.score = torch.nn.Bilinear(5, 5, 1)

    def forward(self, x, edge_index):
        return self.propagate(add_self_loops(edge_index, num_nodes=len(x))[0], x=x)

    def message(self, x_i, x_j, index, size_i):
        return x_j * softmax(self.score(x_i, x_j), index, num_nodes=size_i)


class Counting(pyg.MessagePassing):
    def forward(self, x, edge_index):
        source = edge_index[0]
        weight = 1 / degree(source, dtype=x.dtype)[source]
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_j, weight):
        return x_j * weight[:, None]


class Indexing(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, rows=x[edge_index[0]], size=(len(x), len(x)))

    def message(self, rows):
        return rows


class Doubling(pyg.Linear):
    def forward(self, x):
        return 2 * super().forward(x)
