"""The graph that these scripts share, in place of a download."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected


def citations(num_nodes=300):
    """Papers of three subjects, one of them rare, which mostly cite their own subject."""
    torch.manual_seed(0)
    y = torch.multinomial(torch.tensor([0.55, 0.33, 0.12]), num_nodes, replacement=True)
    x = F.one_hot(y, 8) + torch.randn(num_nodes, 8)
    pairs = torch.randint(num_nodes, (2, 8 * num_nodes))
    kept = (y[pairs[0]] == y[pairs[1]]) | (torch.rand(pairs.size(1)) < 0.1)
    edge_index = to_undirected(remove_self_loops(pairs[:, kept])[0], num_nodes=num_nodes)
    part = torch.randint(3, (num_nodes,))
    return Data(x, edge_index, y=y, train_mask=part == 0, val_mask=part == 1, test_mask=part == 2)
