"""Small random graphs with several kinds of node."""

import torch
from torch_geometric.data import HeteroData

SIZES = {"user": 40, "item": 25, "order": 60, "shop": 2}
WIDTHS = {"user": 5, "item": 7, "order": 3, "shop": 4}
EDGES = {
    ("user", "rates", "item"): 150,
    ("item", "rev_rates", "user"): 150,
    ("user", "follows", "user"): 80,
    ("order", "by", "user"): 60,
    ("user", "placed", "order"): 60,
    ("item", "in", "order"): 90,
    ("shop", "sells", "item"): 30,
    ("item", "sold_by", "shop"): 30,
    ("shop", "bans", "user"): 0,
}
CLASSES = 3
LAST_TIME = 20


def random_hetero(seed=0, *, timed=False, featureless=(), scale=1, dtype=torch.float64):
    """It has duplicates, loops, an empty relation, and a set of two nodes. Users have labels and
    masks. If `timed`, orders and ratings have times below LAST_TIME, with many ties."""
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    sizes = {name: size if name == "shop" else size * scale for name, size in SIZES.items()}

    def integers(high, count):
        return torch.randint(high, (count,), generator=generator)

    for name, size in sizes.items():
        x = torch.randn(size, WIDTHS[name], generator=generator, dtype=dtype)
        data[name].update({"num_nodes": size} if name in featureless else {"x": x})
    for (source, name, target), count in EDGES.items():
        ends = [integers(sizes[source], count * scale), integers(sizes[target], count * scale)]
        data[source, name, target].edge_index = torch.stack(ends)
    data["rev_rates"].edge_index = data["rates"].edge_index.flip(0)
    users, part = data["user"], integers(4, sizes["user"])
    users.y = integers(CLASSES, sizes["user"])
    users.train_mask, users.val_mask, users.test_mask = part < 2, part == 2, part == 3
    if timed:
        data["order"].time = integers(LAST_TIME, sizes["order"])
        data["rates"].time = data["rev_rates"].time = integers(LAST_TIME, data["rates"].num_edges)
    return data
