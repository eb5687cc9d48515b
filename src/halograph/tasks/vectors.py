"""Starting a run's table from an earlier run's vectors."""

import os
from pathlib import Path

import pyarrow as pa

from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.tasks import run_folder
from halograph.tasks.settings import RunSettings


def earlier_run(settings: RunSettings) -> Path | None:
    """What --warm-start gives: a run folder or a file."""
    given = settings.warm_start
    return None if given is None else Path(os.path.expanduser(given))  # noqa: PTH111 (it may raise)


def warm_start(table: ShardedEmbedding, settings: RunSettings, ids: pa.Array, drawn: bool) -> None:
    """Collective. `drawn`: the run is scored on a split that the graph does not give."""
    if (path := earlier_run(settings)) is None:
        return
    files = (path / name for name in (run_folder.VECTORS, run_folder.EMBEDDINGS))
    kept = table.warm_start(next(filter(Path.is_file, files), path), ids)
    if group.rank() == 0:
        print(f"Warm start: {kept:,} of {len(ids):,} nodes keep their vectors.", flush=True)
        if drawn:
            print("Note: scores are too high if they were trained on what this run holds out.")
