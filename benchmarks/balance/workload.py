"""What every experiment trains: the built-in GraphSAGE, 3 layers, width 128, dropout 0.5."""

from pathlib import Path

import numpy as np

import halograph as hg
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.profile import Timings, timed
from halograph.tasks.settings import Settings


class Workload:
    """A shard with a model of its own, so that several can take turns. Collective."""

    def __init__(self, store: Path, placement: np.ndarray | None = None) -> None:
        graph = hg.open(store)
        self.shard = hg.Shard(graph, placement=placement)
        model = hg.NodeModel(
            "sage",
            in_channels=graph.num_features,
            hidden_channels=128,
            out_channels=graph.num_classes,
            num_layers=3,
            dropout=0.5,
            input_dropout=0.0,
        )
        settings = Settings(weight_decay=0.0)
        self.step = training_step(hg.parallelize(model), self.shard, Classes(None), settings)

    def epoch(self) -> Timings:
        return timed(self.step)[1]
