"""What the studies of balancing train."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MessagePassing, SAGEConv

import halograph as hg
from halograph.models.forward import calibrate
from halograph.runs.settings import Settings
from halograph.sharded.shard import LocalShard
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.profile import Timings, timed
from halograph.tasks.trainer import Trainer

# Layers, width and heads.
BUILT_IN = {"gcn": (3, 128, 1), "sage": (3, 128, 1), "gat": (3, 128, 4), "gatv2": (2, 64, 4)}


class GatedConv(MessagePassing):
    """A user's own layer, for the general route: each neighbour passes a gate of both ends."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(aggr="mean")
        self.own, self.other = torch.nn.Linear(inputs, outputs), torch.nn.Linear(inputs, outputs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        own = self.own(x)
        return own + self.propagate(edge_index, x=self.other(x), gate=own[:, :1])

    def message(self, x_j: Tensor, gate_i: Tensor) -> Tensor:
        return x_j * (gate_i + x_j[:, :1]).sigmoid()


class Gated(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = GatedConv(inputs, 8), torch.nn.Linear(8, outputs)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.last(self.first(x, edge_index).relu())


class Workload:
    """Collective: a shard and a model. "max" is sage with a maximum, and "general" is `Gated`."""

    def __init__(self, store: str, placement: np.ndarray | None, model: str) -> None:
        graph = hg.open(store)
        if model == "general":
            self.shard = shard = hg.Shard(graph, placement=placement)
            self._model = hg.parallelize(Gated(graph.num_features, graph.num_classes))

            def losses(_: None) -> Tensor:
                out, mask = self._model(shard.x, shard.edge_index), shard.train_mask
                return F.cross_entropy(out[mask], shard.y[mask], reduction="none")

            optimizer = torch.optim.Adam(self._model.parameters())
            self.step = Trainer([optimizer], lambda *_: [None], losses)
            return
        self.shard = shard = LocalShard(graph._store, placement)
        layers, width, heads = BUILT_IN[kind := "sage" if model == "max" else model]
        plain = hg.NodeModel(
            kind,
            in_channels=graph.num_features,
            hidden_channels=width,
            out_channels=graph.num_classes,
            num_layers=layers,
            heads=heads,
            dropout=0.5,
        )
        if model == "max":
            for layer, conv in enumerate(plain.convs):
                plain.convs[layer] = SAGEConv(conv.in_channels, conv.out_channels, aggr="max")
        self._model = hg.parallelize(plain)
        self.step = training_step(self._model, shard, Classes(None), Settings(weight_decay=0.0))

    def calibrate(self) -> None:
        if isinstance(self._model, hg.NodeModel):
            calibrate(self._model, self.shard, 0, "node")
        else:
            self.shard.calibrate(self._model)

    def epoch(self) -> Timings:
        return timed(self.step)[1]
