"""What the experiments train: a built-in model of 3 layers, width 128 and dropout 0.5."""

from pathlib import Path

import numpy as np
from torch_geometric.nn import SAGEConv

import halograph as hg
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.profile import Timings, timed
from halograph.tasks.settings import Settings


class Workload:
    """A shard with a model of its own, so that several can take turns. Collective."""

    def __init__(
        self, store: Path, placement: np.ndarray | None = None, kind: str = "sage"
    ) -> None:
        graph = hg.open(store)
        self.shard = hg.Shard(graph, placement=placement)
        model = hg.NodeModel(
            "sage" if kind == "max" else kind,
            in_channels=graph.num_features,
            hidden_channels=128,
            out_channels=graph.num_classes,
            num_layers=3,
            dropout=0.5,
            input_dropout=0.0,
            heads=4 if kind in ("gat", "gatv2") else 1,
        )
        if kind == "max":
            for layer, conv in enumerate(model.convs):
                model.convs[layer] = SAGEConv(conv.in_channels, conv.out_channels, aggr="max")
        settings = Settings(weight_decay=0.0)
        self.step = training_step(hg.parallelize(model), self.shard, Classes(None), settings)

    def epoch(self) -> Timings:
        return timed(self.step)[1]
