"""Customers, orders and items with times: who orders again, judged by the past alone."""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, Linear, SAGEConv
from torch_geometric.transforms import ToUndirected

import halograph as hg
from halograph import NeighborLoader

parser = argparse.ArgumentParser()
parser.add_argument("--neighbors", type=int, default=3, help="-1 takes all, and in order")
args = parser.parse_args()

# Each of 30 customers orders until a day of their own.
torch.manual_seed(0)
last_day, buyer = torch.randint(20, 130, (30,)), torch.randint(30, (300,))
day = (torch.rand(300) * last_day[buyer]).long()
data = HeteroData()
data["customer"].x, data["item"].x = torch.randn(30, 2), torch.randn(10, 3)
data["order"].x, data["order"].time = torch.randn(300, 4), day
data["order", "by", "customer"].edge_index = torch.stack([torch.arange(300), buyer])
data["order", "of", "item"].edge_index = torch.stack([torch.arange(300), torch.randint(10, (300,))])
data = ToUndirected()(data)
data = hg.distribute(data)


def loader(days, shuffle):
    """Asks about every customer on each of these days."""
    customers, times = torch.cartesian_prod(torch.arange(30), torch.tensor(days)).T
    labels = (last_day[customers] > times).to(torch.get_default_dtype())

    def with_labels(batch):
        batch["customer"].y = labels[batch["customer"].input_id]
        return batch

    return NeighborLoader(
        data,
        num_neighbors=[args.neighbors] * 2,
        input_nodes=("customer", customers),
        input_time=times,
        time_attr="time",
        temporal_strategy="last",
        transform=with_labels,
        batch_size=30,
        shuffle=shuffle,
    )


class Net(torch.nn.Module):
    def __init__(self, widths, edge_types):
        super().__init__()
        self.encoders = torch.nn.ModuleDict({name: Linear(n, 16) for name, n in widths.items()})
        self.of_age, self.head = Linear(1, 16), Linear(16, 1)
        self.convs = torch.nn.ModuleList(
            HeteroConv({each: SAGEConv(16, 16) for each in edge_types}) for _ in range(2)
        )

    def forward(self, batch):
        seeds, orders = batch["customer"], batch["order"]
        xs = {name: self.encoders[name](x) for name, x in batch.x_dict.items()}
        age = seeds.seed_time[orders.batch] - orders.time  # Also there as orders.age.
        xs["order"] = xs["order"] + self.of_age(age.unsqueeze(1) / 10)
        for conv in self.convs:
            xs = {name: x.relu() for name, x in conv(xs, batch.edge_index_dict).items()}
        return self.head(xs["customer"][: seeds.batch_size]).squeeze(1)


model = Net(data.num_node_features, data.edge_types)
model = hg.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
train, test = loader([50, 70], shuffle=args.neighbors > 0), loader([90], shuffle=False)
for _ in range(3):
    for batch in train:
        optimizer.zero_grad()
        out = model(batch)
        loss = F.binary_cross_entropy_with_logits(out, batch["customer"].y.to(out.device))
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        right = sum(int(((model(b).cpu() > 0) == b["customer"].y).sum()) for b in test)
    print(f"loss {loss.item():.4f}, right about {right} of 30 customers on day 90")
