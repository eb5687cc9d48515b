"""The typed graph that these scripts share, in place of a download."""

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData


def shopping(users=200, items=80):
    """Users of three tastes, who mostly buy items of their taste. Only items have features."""
    torch.manual_seed(0)
    taste, kind = torch.randint(3, (users,)), torch.randint(3, (items,))
    buyer, item = torch.randint(users, (10 * users,)), torch.randint(items, (10 * users,))
    kept = (taste[buyer] == kind[item]) | (torch.rand(len(item)) < 0.1)
    data, part = HeteroData(), torch.randint(2, (users,))
    data["user"].update({"y": taste, "train_mask": part == 0, "test_mask": part == 1})
    data["user"].node_id = torch.arange(users)
    data["item"].x = F.one_hot(kind, 8) + 0.5 * torch.randn(items, 8)
    data["user", "buys", "item"].edge_index = torch.stack([buyer[kept], item[kept]])
    data["user", "follows", "user"].edge_index = torch.randint(users, (2, users))
    return data
