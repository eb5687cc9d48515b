"""Predicting the labels of nodes."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.sampling.loaders import InPlaceLoader, NeighborLoader
from halograph.sampling.requests import Names
from halograph.sharded.shard import Shard
from halograph.store.format import SPLITS
from halograph.tasks import export, run_folder
from halograph.tasks.descent import Descent, adam
from halograph.tasks.loop import Scores
from halograph.tasks.models import NodeModel, on_batch, on_shard, reads_in_place, select
from halograph.tasks.modes import FullGraph, Mode, ids_of
from halograph.tasks.objectives import Objective, choose_objective
from halograph.tasks.settings import Settings

_MASKS = dict(zip(SPLITS, Shard._MASKS, strict=True))


class NodeTask:
    """Collective, as are its methods."""

    unit = "nodes"

    def __init__(self, mode: Mode, settings: Settings) -> None:
        self._mode, self._settings = mode, settings
        counts = group.all_reduce(torch.stack([mode[mask].sum() for mask in _MASKS.values()]))
        self.sizes: dict[str, int] = dict(zip(SPLITS, counts.tolist(), strict=True))
        if not self.sizes["train"]:
            raise HalographError(
                "No labelled node is in the train split. Mark some as 'train' in the split column, "
                "or leave that column out to have a split drawn."
            )
        labels, values = mode.source.facts.labels, mode.source.ask(Names(0, 0)).get("label_values")
        assert labels is not None
        train_y = mode["y"][mode["train_mask"]]
        self._objective = choose_objective(labels, values, train_y, settings.metric)
        self.metric, self.output_scale = self._objective.metric, self._objective.output_scale()
        self.outputs = labels.width
        self.labels: dict[str, Any] = asdict(labels)
        self.labels["values"] = None if values is None else values.to_pylist()

    def training_epoch(self, model: NodeModel) -> Descent:
        mode, objective = self._mode, self._objective
        if isinstance(mode, FullGraph):
            return training_step(model, mode.shard, objective, self._settings)
        kind = InPlaceLoader if reads_in_place(model, mode.source) else NeighborLoader
        loader = kind(input_nodes="train", **mode.loading)
        return sampled_epoch(model, loader, objective, self._settings)

    def validate(self, model: NodeModel) -> Scores:
        mask = self._mode["val_mask"]
        return self._objective.scores(self._mode.outputs(model, mask), self._mode["y"][mask])

    def scores(self, out: Tensor, split: str) -> Scores:
        mask = self._mode[_MASKS[split]]
        return self._objective.scores(out[mask], self._mode["y"][mask])

    def write(self, folder: Path, out: Tensor) -> None:
        mode, path = self._mode, folder / run_folder.PREDICTIONS
        ids, columns = ids_of(mode.source), self._objective.columns
        export.write_predictions(path, mode.nodes, ids, out, mode["split"], columns)


def training_step(
    model: NodeModel, shard: Shard, objective: Objective, settings: Settings
) -> Descent:
    """An epoch on the whole graph."""

    def losses(_: None) -> Tensor:
        mask = shard.train_mask  # Read afresh: rows may move between epochs.
        return objective.losses(on_shard(model, shard, mask), select(shard, shard.y, mask))

    return Descent(adam(model, settings), lambda *_: [None], losses)


def sampled_epoch(
    model: NodeModel, loader: NeighborLoader, objective: Objective, settings: Settings
) -> Descent:
    features = loader.features if isinstance(loader, InPlaceLoader) else None

    def losses(batch: Any) -> Tensor:
        return objective.losses(on_batch(model, batch, features), batch.y[: batch.batch_size])

    return Descent(adam(model, settings), loader._batches, losses)
