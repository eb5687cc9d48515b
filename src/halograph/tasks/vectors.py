"""Starting a run's table from an earlier run's vectors."""

import os
from pathlib import Path

import pyarrow as pa

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.tasks.settings import RunSettings


def earlier_file(settings: RunSettings, name: str) -> Path | None:
    """The file `name` of the run that --warm-start gives, or else the file that it gives."""
    if settings.warm_start is None:
        return None
    path = Path(os.path.expanduser(settings.warm_start))  # noqa: PTH111 (pathlib may raise)
    return path / name if path.is_dir() else path


def warm_start(table: ShardedEmbedding, settings: RunSettings, name: str, ids: pa.Array) -> None:
    """Collective."""
    if (path := earlier_file(settings, name)) is not None:
        kept = table.warm_start(path, ids)
        if group.rank() == 0:
            print(f"Warm start: {kept:,} of {len(ids):,} nodes keep their vectors.", flush=True)
