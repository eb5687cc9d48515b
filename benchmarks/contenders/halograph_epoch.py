"""Halograph, with a built-in model and with a user's."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

import halograph as hg
from benchmarks.contenders.pyg_peer import PygModel
from benchmarks.contenders.training import LEARNING_RATE, Epoch, count_classes, layer_sizes, read
from halograph.cluster import group
from halograph.cluster.worker import Worker
from halograph.models.forward import calibrate
from halograph.runs.settings import Settings
from halograph.sharded.shard import LocalShard
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.recipe import make_model, model_arguments


class OnShard(Epoch):
    def __init__(self, inputs: dict) -> None:
        self.graph = hg.open(inputs["store"])
        self.shard = self.make_shard()

    def make_shard(self) -> hg.Shard | LocalShard:
        return hg.Shard(self.graph)

    def facts(self) -> dict:
        return {"partitioner": self.graph._store.origin.get("partitioner")}

    @staticmethod
    def barrier() -> None:
        group.barrier()


class BuiltIn(OnShard):
    def __init__(self, inputs: dict, device: str, width: int, **options) -> None:
        super().__init__(inputs)
        self.settings = Settings(hidden=width, lr=LEARNING_RATE, weight_decay=0.0, **options)
        arguments = model_arguments(self.settings, self.shard.x.shape[1], count_classes(inputs))
        self.model = make_model(arguments, self.settings, torch.float32)

    def make_shard(self) -> LocalShard:
        return LocalShard(self.graph._store)

    def load(self) -> None:
        calibrate(self.model, self.shard, 0, True)  # As `halograph train` does.
        self.step = training_step(self.model, self.shard, Classes(None), self.settings)


class Halves(BuiltIn):
    """Each worker trains alone on a copy of half the graph: all that two cores could give."""

    def __init__(self, inputs: dict, **options) -> None:
        self._alone = Worker(device=hg.device())
        with self._alone.entered():
            super().__init__(inputs | {"store": inputs["half"]}, **options)

    def load(self) -> None:
        with self._alone.entered():
            super().load()
        epoch = self.step

        def step() -> Tensor:
            with self._alone.entered():
                return epoch()

        self.step = step


class UserModel(OnShard):
    def __init__(
        self, inputs: dict, device: str, model: str, layers: int, width: int, **rest
    ) -> None:
        super().__init__(inputs)
        sizes = layer_sizes(self.shard.x.shape[1], width, count_classes(inputs), layers)
        self.model = hg.parallelize(PygModel(model, sizes, **rest))

    def loss(self) -> Tensor:
        shard, mask = self.shard, self.shard.train_mask
        out = self.model(shard.x, shard.edge_index)
        return hg.mean(F.cross_entropy(out[mask], shard.y[mask], reduction="none"))


class Script(Epoch):
    """A plain PyG script with the two lines. Its graph is the store, or a `Data` on each worker."""

    def __init__(
        self, inputs: dict, device: str, model: str, layers: int, width: int, **rest
    ) -> None:
        self.data = hg.distribute(self.graph(inputs))
        sizes = layer_sizes(self.data.num_features, width, count_classes(inputs), layers)
        self.model = hg.parallelize(PygModel(model, sizes, **rest))

    @staticmethod
    def graph(inputs: dict) -> str | Data:
        return inputs["store"]

    def loss(self) -> Tensor:
        data, mask = self.data, self.data.train_mask
        return F.cross_entropy(self.model(data.x, data.edge_index)[mask], data.y[mask])

    @staticmethod
    def barrier() -> None:
        group.barrier()


class ScriptOnData(Script):
    @staticmethod
    def graph(inputs: dict) -> Data:
        x, edge_index, y, split = read(inputs["graph"], "x", "edge_index", "y", "split")
        return Data(x, edge_index, y=y, train_mask=split == 0)
