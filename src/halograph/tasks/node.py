"""Predicting the labels of nodes."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.models.forward import on_batch, on_shard, reads_in_place, select
from halograph.models.node_model import NodeModel
from halograph.runs import export, run_folder
from halograph.runs.settings import Settings
from halograph.runtime.host_memory import free_host_bytes
from halograph.sampling.loaders import InPlaceLoader, NeighborLoader
from halograph.sampling.requests import Names
from halograph.sharded.shard import Shard
from halograph.store.format import SPLITS
from halograph.store.labels import Labels
from halograph.tasks.loop import Scores
from halograph.tasks.modes import FullGraph, Mode, compute_dtype, ids_of
from halograph.tasks.objectives import Objective, choose_objective
from halograph.tasks.trainer import Trainer, adam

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
        labels, values = (
            mode.source.metadata.labels,
            mode.source.ask(Names(0, 0)).get("label_values"),
        )
        assert labels is not None
        train_y = mode["y"][mode["train_mask"]]
        _check_room(mode, labels, settings)
        self._objective = choose_objective(
            labels, values, train_y, settings.metric, settings.class_weight
        )
        self.metric, self.output_scale = self._objective.metric, self._objective.output_scale()
        self.outputs = labels.width
        self.labels: dict[str, Any] = asdict(labels) | self._objective.describe()
        self.labels["values"] = None if values is None else values.to_pylist()

    def training_epoch(self, model: NodeModel) -> Trainer:
        mode, objective = self._mode, self._objective
        if isinstance(mode, FullGraph):
            return training_step(model, mode.shard, objective, self._settings)
        kind = InPlaceLoader if reads_in_place(model, mode.source) else NeighborLoader
        loader = mode.loader(kind)
        return sampled_epoch(model, loader, objective, self._settings)

    def validate(self, model: NodeModel) -> Scores:
        mask = self._mode["val_mask"]
        return self._objective.scores(self._mode.outputs(model, mask), self._mode["y"][mask])

    def scores(self, out: Tensor, split: str) -> Scores:
        mask = self._mode[_MASKS[split]]
        return self._objective.scores(out[mask], self._mode["y"][mask])

    def baselines(self) -> dict[str, float]:
        y = self._mode["y"][self._mode["test_mask"]]
        return self._objective.baselines(y) if self.sizes["test"] else {}

    def write(self, folder: Path, out: Tensor) -> None:
        mode, path = self._mode, folder / run_folder.PREDICTIONS
        ids, columns = ids_of(mode.source), self._objective.columns
        export.write_predictions(path, mode.nodes, ids, out, mode["split"], columns)


def _check_room(mode: Mode, labels: Labels, settings: Settings) -> None:
    """Collective: name the classes as the cause, before an allocation fails or the kernel kills."""
    if labels.kind == "regression" or labels.width <= settings.hidden or settings.memory:
        return
    local_workers = machine.sharing().local_workers
    if isinstance(mode, FullGraph):  # The scores, their gradient, and the loss's own copy.
        copies, free = 3, machine.memory(local_workers)[1]
    else:
        copies, free = 1, free_host_bytes() / local_workers
    needed = copies * len(mode.nodes) * labels.width * compute_dtype(mode.source).itemsize
    every_needed, every_free = group.all_gather([needed, min(free, needed)])
    if (lack := every_needed - every_free).any():
        worker, noun = lack.argmax(), "classes" if labels.kind == "class" else "labels"
        raise HalographError(
            f"A score for each of {labels.width:,} {noun} and {mode.nodes.total:,} nodes takes "
            f"{every_needed[worker] / 2**30:,.1f} GiB on worker {worker}, which has "
            f"{every_free[worker] / 2**30:,.1f} GiB. If the labels are quantities, import them "
            f"with --label-kind regression. If they are ids, choose another --label. Otherwise "
            f"merge rare {noun}, or use more machines."
        )


def training_step(
    model: NodeModel, shard: Shard, objective: Objective, settings: Settings
) -> Trainer:
    """An epoch on the whole graph."""

    def losses(_: None) -> Tensor:
        mask = shard.train_mask  # Read afresh: rows may move between epochs.
        return objective.losses(on_shard(model, shard, mask), select(shard, shard.y, mask))

    return Trainer(adam(model, settings), lambda *_: [None], losses)


def sampled_epoch(
    model: NodeModel, loader: NeighborLoader, objective: Objective, settings: Settings
) -> Trainer:
    features = loader.features if isinstance(loader, InPlaceLoader) else None

    def losses(batch: Any) -> Tensor:
        return objective.losses(on_batch(model, batch, features), batch.y[: batch.batch_size])

    return Trainer(adam(model, settings), loader._batches, losses)
