"""Predicting the labels of nodes."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor
from torch.optim import Optimizer

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.models.forward import on_sample, on_shard, reads_in_place, select
from halograph.models.node_model import NodeModel
from halograph.runs import run_folder
from halograph.runs.settings import Settings
from halograph.runs.summary import LabelSummary, Summary
from halograph.runtime.host_memory import free_host_bytes
from halograph.sampling.hop import Sample
from halograph.sampling.loaders import InPlaceLoader, NeighborLoader
from halograph.sampling.requests import Names
from halograph.sharded.parquet import write_rows
from halograph.sharded.shard import LocalShard
from halograph.store.format import SPLITS
from halograph.store.labels import Labels
from halograph.tasks.batch_steps import on_batches
from halograph.tasks.gnn import GnnTask
from halograph.tasks.inference import Inference
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.modes import FullGraph, Mode, Streamed, compute_dtype
from halograph.tasks.objectives import Objective, choose_objective, of_run
from halograph.tasks.scores import Scores
from halograph.tasks.trainer import Trainer, adam

_MASKS = dict(zip(SPLITS, LocalShard.MASKS, strict=True))
_OUTPUTS = {"class": "classes", "multilabel": "labels", "regression": "regression targets"}


class NodeTask(GnnTask):
    def __init__(self, job: Training) -> None:
        super().__init__(job)
        mode, settings = self.mode, self.settings
        counts = group.all_reduce(torch.stack([mode[mask].sum() for mask in _MASKS.values()]))
        self.sizes = dict(zip(SPLITS, counts.tolist(), strict=True))
        if not self.sizes["train"]:
            raise HalographError(
                "No labelled node is in the train split. Mark some as 'train' in the split column, "
                "or leave that column out to have a split drawn."
            )
        labels = self.source.metadata.labels
        values = self.source.ask(Names(0, 0)).get("label_values")
        assert labels is not None
        train_y = mode["y"][mode["train_mask"]]
        _check_room(mode, labels, settings)
        self._objective = choose_objective(
            labels, values, train_y, settings.metric, settings.class_weight
        )
        self.metric, self.output_scale = self._objective.metric, self._objective.output_scale()
        self._labels: LabelSummary = {"kind": labels.kind, "width": labels.width}
        self._labels |= self._objective.describe()
        self._labels["values"] = None if values is None else values.to_pylist()
        if self._labels.get("at_least_one"):  # That rule came with this option.
            self.is_outdated = self.checkpoints.predates("both_ways")
        self.make_model(labels.width)

    def describe_graph(self) -> str:
        outputs = f"{self._labels['width']:,} {_OUTPUTS[self._labels['kind']]}"
        return f"{super().describe_graph()}, {outputs}"

    def trainer(self) -> Trainer:
        if isinstance(self.mode, FullGraph):
            return training_step(self.model, self.mode.shard, self._objective, self.settings)
        if isinstance(self.mode, Streamed):
            return streamed_step(self.model, self.mode, self._objective, self.settings)
        kind = InPlaceLoader if reads_in_place(self.model, self.source) else NeighborLoader
        optimizers = adam(self.model, self.settings)  # Tables take their room on a card first.
        loader = self.mode.loader(kind)
        return sampled_epoch(self.model, loader, self._objective, self.settings, optimizers)

    def validate(self) -> Scores:
        mask = self.mode["val_mask"]
        return self._objective.scores(self.mode.outputs(self.model, mask), self.mode["y"][mask])

    def scores(self, out: Tensor, split: str) -> Scores:
        mask = self.mode[_MASKS[split]]
        return self._objective.scores(out[mask], self.mode["y"][mask])

    def write_outputs(self, out: Tensor, ids: pa.Array, folder: Path) -> None:
        def encode(out: Tensor, split: Tensor) -> dict[str, pa.Array]:
            codes = pa.array(split.numpy(), mask=split.numpy() < 0)
            return {**self._objective.columns(out), "split": pa.array(SPLITS).take(codes)}

        columns = {"out": out, "split": self.mode["split"]}
        write_rows(folder / run_folder.PREDICTIONS, self.mode.nodes, ids, columns, encode)

    def baselines(self) -> dict[str, float]:
        return self._objective.baselines(self.mode["y"][self.mode["test_mask"]])

    def summarize(self, summary: Summary) -> Summary:
        return replace(super().summarize(summary), labels=self._labels)

    @staticmethod
    def predict(job: Prediction) -> int:
        if job.embeddings:
            return Inference(job, hidden=True).write()
        assert job.run.summary.labels is not None
        return Inference(job).write(of_run(job.run.summary.labels).columns)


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
    model: NodeModel, shard: LocalShard, objective: Objective, settings: Settings
) -> Trainer:
    """An epoch on the whole graph."""

    def losses(_: None) -> Tensor:
        mask = shard.train_mask  # Read afresh: rows may move between epochs.
        return objective.losses(on_shard(model, shard, mask), select(shard, shard.y, mask))

    return Trainer(adam(model, settings), lambda *_: [None], losses)


def streamed_step(
    model: NodeModel, mode: Streamed, objective: Objective, settings: Settings
) -> Trainer:
    mask = mode["train_mask"]

    def losses(_: None) -> Tensor:
        return objective.losses(mode.outputs(model, mask), mode["y"][mask])

    return Trainer(adam(model, settings), lambda *_: [None], losses, "the graph streams")


def sampled_epoch(
    model: NodeModel,
    loader: NeighborLoader,
    objective: Objective,
    settings: Settings,
    optimizers: list[Optimizer] | None = None,
) -> Trainer:
    def losses(sample: Sample, _: object) -> Tensor:
        return objective.losses(on_sample(model, sample), sample.seed_labels())

    return on_batches(model, loader, settings, optimizers or adam(model, settings), losses)
