"""What the tasks of `halograph embed` share: the model is a table, with a row for each node."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.homes import choice, tiers
from halograph.homes.choice import Choice, Home
from halograph.homes.pieces import Pieces
from halograph.kernels.ops.gather import Tiered
from halograph.runs import run_folder
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.export import Provenance, writer_for, writer_in
from halograph.runs.snapshot import Snapshot
from halograph.runtime import capture
from halograph.sampling.sampler import Sampler
from halograph.sharded.lookup import own_share
from halograph.sharded.parquet import write_tables
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.progress import describe_resources
from halograph.tasks.task import Task


class EmbeddingTask(Task):
    table: ShardedEmbedding
    settings: EmbedSettings
    _home_of_edges = Choice(Home.FILES)

    def __init__(self, job: Training) -> None:
        assert job.graph is not None
        self.store = job.graph._store
        group.require_same_graph(self.store.fingerprint)
        source = Sampler(self.store)  # It is not kept, since it may hold a code for each edge.
        self.store.check_positions("source", self.store.source)
        super().__init__(job, source)

    def describe(self) -> list[str]:
        return [
            f"Graph: {self.store.num_nodes:,} nodes, {self.store.num_edges:,} edges",
            f"Model: {self.settings.model}, dim {self.settings.dim}; {describe_resources()}",
        ]

    def prepare(self) -> None:
        run = self.folder and (run_folder.extended(self.folder) or self.folder)
        # A run that goes on must not keep the vectors that it first ended with.
        if group.all_reduce_any(run is not None and (run / run_folder.EMBEDDINGS_NPY).exists()):
            self.settings = replace(self.settings, npy=True)
        if self.warm_start is not None:
            self.warm_start.fill(self.table, self.store.ids())

    def homes(self) -> dict[str, Choice]:
        return {"edges": self._home_of_edges, "vectors": self.table._choice}

    def settle_edges(
        self,
        arrays: dict[str, Pieces],
        heat: Callable[[], np.ndarray] | None = None,
        spare: int = 0,
    ) -> dict[str, Tiered] | None:
        """Collective: `arrays` where a card can draw from them, or None if the host must draw.

        It must for a table in its own memory, which needs each step's ids. `heat` and `spare` are
        those of `tiers.settle`.
        """
        if not self.table._storage.is_on_card:
            return None
        room = choice.free_room()
        if room.card <= spare:
            return None
        if (settled := tiers.settle(arrays, room, tiers.PAGE_BITS, heat, spare=spare)) is None:
            return None
        self._home_of_edges = settled.choice
        return settled.arrays

    def shares(self, count: int, step: int) -> Iterator[tuple[int, range]]:
        """For each batch of `count` things from `step` on: its first, and this worker's."""
        size = self.settings.batch_size
        for first in range(0, count, size)[step:]:
            yield first, range(first, count)[own_share(min(size, count - first))]

    def write(self, folder: Path) -> None:
        tables = self.table._as_tables(self.store.ids())
        write_tables(folder / run_folder.EMBEDDINGS, tables, writer_in(folder))
        if self.settings.npy:
            self.table.write(folder / run_folder.EMBEDDINGS_NPY)

    @staticmethod
    def predict(job: Prediction) -> int:
        ids = job.run.ids(run_folder.EMBEDDINGS)
        writer = writer_for(job.out, Provenance.of_run(job.run).writer)
        tables = load_embeddings(job.run, ids)._as_tables(ids)
        if job.asked is not None:  # Only worker 0 has it, and rows.
            tables = _only(tables, job.asked.nodes)
        write_tables(job.out, tables, writer)
        return len(ids if job.asked is None else job.asked.nodes)


def _only(tables: Iterator[pa.Table], rows: np.ndarray) -> Iterator[pa.Table]:
    """These `rows` of all the tables, in their order. Only worker 0's tables have any."""
    rising, start, parts = np.sort(rows), 0, []
    for table in tables:
        low, high = np.searchsorted(rising, [start, start + len(table)])
        parts.append(table.take(rising[low:high] - start))
        start += len(table)
    joined = pa.concat_tables(parts)
    yield joined.take(np.searchsorted(rising, rows)) if start else joined


def on_card(numbers: list[int]) -> Tensor:
    """A batch's own numbers, sent without waiting."""
    return capture.numbers(lambda: numbers, torch.int64, group.device())


def load_embeddings(
    run: Snapshot, ids: pa.Array, table: ShardedEmbedding | None = None
) -> ShardedEmbedding:
    """Collective: a finished run's, in `table` or in a new one."""
    if table is None:
        table = ShardedEmbedding(len(ids), run.summary.settings["dim"], std=0)
    with run.file(run_folder.EMBEDDINGS) as path:
        table._read(path, ids)
    return table
