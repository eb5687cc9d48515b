"""What the tasks of `halograph train` share: a built-in model, on the whole graph or on batches."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.homes.choice import Choice
from halograph.models.forward import calibrate
from halograph.models.node_model import NodeModel, attach_vectors, vectors_of
from halograph.runs import run_folder
from halograph.runs.export import write_weights, writer_in
from halograph.runs.settings import Settings
from halograph.runs.snapshot import Snapshot
from halograph.runs.summary import Summary
from halograph.runtime.context import current_runtime
from halograph.sampling.requests import Links, Names
from halograph.sampling.resident import homes_of
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import write_rows, write_tables
from halograph.tasks import inference, recipe
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.modes import Mode, Sampled, Streamed, compute_dtype, ids_of, whole_graph
from halograph.tasks.progress import describe_resources
from halograph.tasks.scores import Scores
from halograph.tasks.task import Task

_VECTOR_STD = 0.1


class GnnTask(Task):
    """A subclass's `__init__` sets `sizes` and `metric`, and then calls `make_model`."""

    model: NodeModel
    settings: Settings
    output_scale: tuple[Tensor, Tensor] | None = None  # As in `Objective`.

    def __init__(self, job: Training) -> None:
        assert isinstance(job.settings, Settings)
        self.source = open_source(job.graph, job.settings.sampler, job.settings.sampler_timeout)
        super().__init__(job, self.source)
        if self.settings.fanouts:
            self.mode: Mode = Sampled(job.graph, self.source, self.settings, self.split)
            return
        placement = None
        if self.settings.placement and group.rank() == 0:  # Only one machine needs that run.
            earlier = Snapshot(self.settings.placement)
            placement = earlier.placement(self.source.metadata.fingerprint, group.num_workers())
        self.mode = whole_graph(self.source, self.settings, self.split, placement)
        self.shard = self.mode.shard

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
        if isinstance(self.mode, Streamed):
            lines.append(
                "Budget: the graph may not fit, so its features, edges and activations lie in "
                "pinned host memory, and stream through the GPU in chunks."
            )
            if settings.rebalances and group.num_workers() > 1:
                lines.append("Note: a graph that streams is placed as with --balance static.")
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

    def prepare(self) -> None:
        settings, is_placed = self.settings, self.settings.placement or self.checkpoints.latest
        if self.shard is not None and settings.rebalances and not is_placed:
            on_train_mask = settings.spec.scores == "nodes"
            calibrate(self.model, self.shard, settings.embed_dim or 0, on_train_mask)
        if settings.embed_dim:
            size = (self.source.metadata.num_nodes, settings.embed_dim)
            dtype, storage = compute_dtype(self.source), settings.storage
            if storage == "auto" and isinstance(self.mode, Streamed):
                storage = "host"  # Every row gets a gradient, for which the card has no room.
            table = ShardedEmbedding(*size, storage=storage, std=_VECTOR_STD, dtype=dtype)
            attach_vectors(self.model, table)
            if self.warm_start is not None:
                self.warm_start.fill(table, ids_of(self.source))

    def homes(self) -> dict[str, Choice]:
        vectors = vectors_of(self.model)
        homes = {} if vectors is None else {"vectors": vectors._choice}
        if not isinstance(self.mode, Sampled):
            return homes
        return homes_of(self.source, self.split.edges, bool(self.settings.both_ways)) | homes

    def validate(self) -> Scores:
        return self.scores(self.mode.outputs(self.model), "valid")

    def evaluate(self) -> dict[str, Scores]:
        self._out = inference.finite_outputs(self.mode, self.model, "final output")
        self._recipe, self._weights = recipe.portable(
            self.model, self._arguments, self.output_scale
        )
        return {split: self.scores(self._out, split) for split, size in self.sizes.items() if size}

    def write(self, folder: Path) -> None:
        # The model comes first, in case the disk has no room for the rest.
        group.on_first_worker(lambda: write_weights(folder / run_folder.WEIGHTS, self._weights))
        ids = ids_of(self.source)
        if (vectors := vectors_of(self.model)) is not None:
            write_tables(folder / run_folder.VECTORS, vectors._as_tables(ids), writer_in(folder))
        self.write_outputs(self._out, ids, folder)

    def write_outputs(self, out: Tensor, ids: pa.Array, folder: Path) -> None:
        path, columns = folder / run_folder.EMBEDDINGS, {"embedding": out}
        write_rows(path, self.mode.nodes, ids, columns, writer_of=writer_in(folder))

    def placement(self) -> np.ndarray | None:
        return None if isinstance(self.mode, Sampled) else self.mode.placement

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
