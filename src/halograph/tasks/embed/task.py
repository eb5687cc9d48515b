"""What the tasks of `halograph embed` share: the model is a table, with a row for each node."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.runs import run_folder
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.export import Provenance, writer_for, writer_in
from halograph.runs.snapshot import Snapshot
from halograph.sampling.sampler import Sampler
from halograph.sharded.parquet import write_tables
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.progress import describe_resources
from halograph.tasks.task import Task


class EmbeddingTask(Task):
    table: ShardedEmbedding
    settings: EmbedSettings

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

    def write(self, folder: Path) -> None:
        tables = self.table._as_tables(self.store.ids())
        write_tables(folder / run_folder.EMBEDDINGS, tables, writer_in(folder))
        if self.settings.npy:
            self.table.write(folder / run_folder.EMBEDDINGS_NPY)

    @staticmethod
    def predict(job: Prediction) -> int:
        ids = job.run.ids(run_folder.EMBEDDINGS)
        writer = writer_for(job.out, Provenance.of_run(job.run).writer)
        write_tables(job.out, load_embeddings(job.run, ids)._as_tables(ids), writer)
        return len(ids)


def load_embeddings(
    run: Snapshot, ids: pa.Array, table: ShardedEmbedding | None = None
) -> ShardedEmbedding:
    """Collective: a finished run's, in `table` or in a new one."""
    if table is None:
        table = ShardedEmbedding(len(ids), run.summary.settings["dim"], std=0)
    with run.file(run_folder.EMBEDDINGS) as path:
        table._read(path, ids)
    return table
