"""A whole training run: find or make the store, launch the workers, and put the folder in place.

This runs in the process that starts the workers, and so leaves torch to them.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halograph.cluster.job import outside_place
from halograph.cluster.launch import launch
from halograph.errors import HalographError
from halograph.store.graph import Graph
from halograph.tasks import run_folder
from halograph.tasks.embed.settings import EmbedSettings
from halograph.tasks.settings import RunSettings, Settings

# A store, a function that writes one at the path that it is given, or None with samplers.
Origin = Path | Callable[[Path], object] | None


def leads() -> bool:
    """Whether this process writes the run folder. Under torchrun only rank 0 does."""
    place = outside_place()
    return place is None or place.rank == 0


def train(
    source: Origin,
    settings: RunSettings,
    out: Path,
    *,
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
) -> dict[str, Any] | None:
    """Train, write the run folder `out`, and return its summary; None unless this process leads.

    `inputs` are the user's files, which replacing an earlier run must never delete.
    """
    if not leads():
        return _launch(source if isinstance(source, Path) else None, settings, None)
    with run_folder.staged(out, overwrite=overwrite, inputs=inputs) as folder:
        store = folder / run_folder.STORE if callable(source) else source
        if callable(source):
            source(folder / run_folder.STORE)
        if store is not None:
            graph = Graph(store)
            check_trainable(graph.num_classes > 0, settings)
            store = graph.path
        summary = _launch(store, settings, folder)
        summary["store"] = run_folder.STORE if callable(source) else store and str(store)
        run_folder.write_summary(folder, summary)
    return summary


def check_trainable(has_labels: bool, settings: RunSettings) -> None:
    if isinstance(settings, Settings) and settings.task == "node" and not has_labels:
        raise HalographError(
            "The graph has no labels to learn. Import it with --nodes FILE --label COLUMN "
            "(y= in halograph.build), or use --task link."
        )


def _launch(store: Path | None, settings: RunSettings, folder: Path | None) -> Any:
    # torch's idle threads would spin on the cores that a loader needs.
    if isinstance(settings, Settings) and settings.fanouts:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return launch(
        _work,
        store,
        settings,
        folder,
        workers=settings.workers,
        device=settings.device,
        seed=settings.seed,
        threads=settings.threads,
        memory=settings.memory,
    )


def _work(store: Path | None, settings: RunSettings, folder: Path | None) -> dict[str, Any]:
    from halograph.cluster import group

    # Under torchrun, only rank 0 knows where it has put a store that it made.
    leaders_store = group.all_gather_json(store and str(store))[0]
    graph = Graph(store or leaders_store) if leaders_store else None
    folder = folder if group.rank() == 0 else None
    if isinstance(settings, Settings):
        from halograph.tasks.run import run_task

        return run_task(graph, settings, folder)
    from halograph.tasks.embed.run import run_embedding

    assert graph is not None
    assert isinstance(settings, EmbedSettings)
    return run_embedding(graph, settings, folder)
