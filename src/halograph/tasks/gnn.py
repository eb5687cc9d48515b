"""What the tasks of `halograph train` share: a built-in model, on the whole graph or on batches."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.models.forward import calibrate
from halograph.models.node_model import NodeModel, attach_vectors, vectors_of
from halograph.runs import run_folder
from halograph.runs.export import OpenWriter, write_weights
from halograph.runs.resuming import Checkpoints
from halograph.runs.settings import Settings
from halograph.runs.snapshot import Snapshot
from halograph.runs.summary import Summary
from halograph.runs.warm_start import WarmStart
from halograph.runtime.context import current_runtime
from halograph.sampling.requests import Links, Names, Source
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import write_tables
from halograph.store.graph import Graph
from halograph.tasks import inference, recipe
from halograph.tasks.jobs import Prediction
from halograph.tasks.modes import FullGraph, compute_dtype, ids_of
from halograph.tasks.progress import describe_resources
from halograph.tasks.scores import Scores
from halograph.tasks.task import Setup, Task

_VECTOR_STD = 0.1


class GnnTask(Task[Settings]):
    """A subclass's `__init__` sets `sizes` and `metric`, and then calls `make_model`."""

    model: NodeModel
    output_scale: tuple[Tensor, Tensor] | None = None  # As in `Objective`.

    @staticmethod
    def open_source(graph: Graph | None, settings: Settings) -> Source:
        return open_source(graph, settings.sampler, settings.sampler_timeout)

    def __init__(self, setup: Setup[Settings]) -> None:
        super().__init__(setup)
        self.source, settings, placement = setup.source, setup.settings, None
        if settings.placement and group.rank() == 0:  # Only one machine needs that run's folder.
            earlier = Snapshot(settings.placement)
            placement = earlier.placement(self.source.metadata.fingerprint, group.num_workers())
        self.mode = inference.make_mode(setup, placement)
        self.shard = self.mode.shard if isinstance(self.mode, FullGraph) else None

    def make_model(self, outputs: int) -> None:
        metadata, settings = self.source.metadata, self.settings
        inputs = metadata.num_features + (settings.embed_dim or 0)
        self._arguments = recipe.model_arguments(
            settings, inputs, outputs, metadata.relations, weighted=metadata.weighted
        )
        self.model = recipe.make_model(self._arguments, settings, compute_dtype(self.source))

    @abstractmethod
    def scores(self, out: Tensor, split: str) -> Scores:
        """Of the outputs [own nodes, outputs], on a split that is not empty."""

    @abstractmethod
    def write_outputs(self, out: Tensor, folder: Path, with_provenance: OpenWriter) -> None: ...

    def describe(self) -> list[str]:
        settings, unit = self.settings, self.unit
        lines = [
            f"Graph: {self.describe_graph()}",
            self.split.describe(self.sizes, unit),
            f"Model: {settings.model}, layers {settings.layers}, hidden {settings.hidden}; "
            + describe_resources(),
        ]
        if settings.both_ways:
            lines.append("Messages: both ways along each edge. For one way, add --no-both-ways.")
        elif self.source.metadata.direction != "mutual":
            lines.append("Messages: from source to target. To pass them back too, add --both-ways.")
        lines += self.describe_edges()
        if settings.embed_dim:
            lines.append(f"Vectors: {settings.embed_dim} learnt numbers for each node")
        if settings.fanouts:
            lines.append(f"Batches: {settings.batch_size:,} {unit}, neighbours {settings.fanouts}")
        if not self.sizes["valid"]:
            lines.append(
                f"Note: without validation {unit}, all epochs run and the last weights stay."
            )
        return lines

    def describe_graph(self) -> str:
        sizes = "{0.num_nodes:,} nodes, {0.num_edges:,} edges, {0.num_features:,} features"
        return sizes.format(self.source.metadata)

    def describe_edges(self) -> list[str]:
        if self.split.edges is None:
            return []
        sizes = self.source.ask(Links(0, self.split.edges, np.empty(0, np.int64)))["sizes"]
        return [
            f"Edges: {sizes[1:].sum():,} are held out by the graph's edge split, and carry no "
            "messages. To use them, import it with --edge-split ''."
        ]

    def precision(self) -> AbstractContextManager[None]:
        return recipe.dense_precision(self.settings.precision)

    def prepare(self, checkpoints: Checkpoints, start: WarmStart | None) -> None:
        settings, is_placed = self.settings, self.settings.placement or checkpoints.latest
        if self.shard is not None and settings.rebalances and not is_placed:
            on_train_mask = settings.spec.scores == "nodes"
            calibrate(self.model, self.shard, settings.embed_dim or 0, on_train_mask)
        if settings.embed_dim:
            size = (self.source.metadata.num_nodes, settings.embed_dim)
            dtype = compute_dtype(self.source)
            table = ShardedEmbedding(*size, storage=settings.storage, std=_VECTOR_STD, dtype=dtype)
            attach_vectors(self.model, table)
            if start is not None:
                start.fill(table, ids_of(self.source))

    def validate(self) -> Scores:
        return self.scores(self.mode.outputs(self.model), "valid")

    def evaluate(self) -> dict[str, Scores]:
        self._out = inference.finite_outputs(self.mode, self.model, "final output")
        self._recipe, self._weights = recipe.portable(
            self.model, self._arguments, self.output_scale
        )
        return {split: self.scores(self._out, split) for split, size in self.sizes.items() if size}

    def write(self, folder: Path, with_provenance: OpenWriter) -> None:
        # The model comes first, in case the disk has no room for the rest.
        path = folder / run_folder.WEIGHTS
        group.on_first_worker(lambda: write_weights(path, self._weights))
        if (vectors := vectors_of(self.model)) is not None:
            tables = vectors._as_tables(self.ids)
            write_tables(folder / run_folder.VECTORS, tables, with_provenance)
        self.write_outputs(self._out, folder, with_provenance)

    def summarize(self, summary: Summary) -> Summary:
        on_gpu, kernels = group.device().type != "cpu", current_runtime().kernel_choices
        types = self.source.ask(Names(0, 0)).get("type_values")
        return replace(
            summary,
            model=self._recipe | {"both_ways": self.settings.both_ways},
            edge_types=None if types is None else types.to_pylist(),
            moves=0 if self.shard is None else self.shard.version,
            kernels=group.all_gather_json(kernels.summary()) if on_gpu else None,
        )

    @staticmethod
    def predict(job: Prediction) -> int:
        return inference.Inference(job).write()

    @cached_property
    def ids(self) -> pa.Array:
        return ids_of(self.source)
