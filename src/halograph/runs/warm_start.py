"""Starting a run's tables from an earlier run's vectors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.runs import run_folder
from halograph.runs.snapshot import Snapshot


class WarmStart:
    """What --warm-start names: a run, one of its files, or any other Parquet file.

    Collective to make. Only worker 0 reads it, so the other machines need no copy.
    """

    def __init__(self, given: str) -> None:
        self.path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib may raise)
        self.folder = self.path.resolve().parent if self.path.is_file() else self.path
        self.run = group.on_first_worker(
            lambda: Snapshot(self.folder) if run_folder.is_finished(self.folder) else None
        )

    def has(self, name: str) -> bool:
        """On worker 0: whether the folder has this file of a run."""
        return self.run.has(name) if self.run else (self.folder / name).is_file()

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        if self.run is None:
            yield self.folder / name
        else:
            with self.run.file(name) as path:
                yield path

    def fill(self, table: ShardedEmbedding, ids: pa.Array) -> None:
        """Collective."""
        names = [name for name in (run_folder.VECTORS, run_folder.EMBEDDINGS) if self.has(name)]
        if names and not self.path.is_file():
            with self.file(names[0]) as path:
                kept = table.warm_start(path, ids)
        else:
            kept = table.warm_start(self.path, ids)
        if group.rank() == 0:
            print(f"Warm start: {kept:,} of {len(ids):,} nodes keep their vectors.", flush=True)
