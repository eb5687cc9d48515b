"""A whole training run: find or make the store, launch the workers, and put the folder in place.

This runs in the process that starts the workers, and so leaves torch to them.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from halograph.cluster import collector, stopping
from halograph.cluster.job import outside_place
from halograph.cluster.launch import launch
from halograph.drafts import staging_for
from halograph.errors import HalographError
from halograph.store.graph import Graph
from halograph.tasks import run_folder
from halograph.tasks.embed.settings import EmbedSettings
from halograph.tasks.settings import RunSettings, Settings
from halograph.tasks.staging import staged

# A store, a function that writes one at the path that it is given, or None with samplers.
Origin = Path | Callable[[Path], object] | None
_LOCAL = {"threads", "device", "memory", "sampler", "workers"}  # Machines may differ in these.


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
    finish: Callable[[Path, dict[str, Any]], object] = lambda *_: None,
) -> dict[str, Any] | None:
    """Train, write the run folder `out`, and return its summary; None unless this process leads.

    `inputs` are the user's files, which replacing an earlier run must never delete. `finish` adds
    to the folder before its summary is written.
    """
    if not leads():
        return _launch(source if isinstance(source, Path) else None, settings, None)
    with staged(out, overwrite=overwrite, resume=settings.resume, inputs=inputs) as folder:
        store = _import(source, folder) if callable(source) else source
        graph = None if store is None else Graph(store)
        if graph is not None:
            check_trainable(graph.num_classes > 0, settings)
            store = graph.path
        summary = _launch(store, settings, folder)
        is_inside = store == folder / run_folder.STORE
        summary["store"] = run_folder.STORE if is_inside else store and str(store)
        summary["reading"] = graph and graph._store.origin
        finish(folder, summary)
        run_folder.write_summary(folder, summary)
    return summary


def _import(make: Callable[[Path], object], folder: Path) -> Path:
    """A run that resumes has its store, and imports again only to see that it is the same."""
    store = folder / run_folder.STORE
    if not run_folder.checkpoint_numbers(folder) or not store.exists():
        shutil.rmtree(store, ignore_errors=True)
        make(store)
        return store
    make(again := staging_for(store))
    run_folder.check_same_graph(
        *(run_folder.identify(Graph(path)._store) for path in (again, store))
    )
    shutil.rmtree(again)
    return store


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
    with stopping.deferred():
        return launch(_work, store, settings, folder, **settings.launching)


@stopping.deferred()
def _work(store: Path | None, settings: RunSettings, folder: Path | None) -> dict[str, Any]:
    from halograph.cluster import group

    shared = {name: value for name, value in asdict(settings).items() if name not in _LOCAL}
    group.require_same("options", shared, "Give every machine the same command.")
    # Under torchrun, only rank 0 knows where it has put a store that it made.
    leaders_store = group.from_first_worker(store and str(store))
    graph = Graph(store or leaders_store) if leaders_store else None
    folder = folder if group.rank() == 0 else None
    if isinstance(settings, Settings):
        with collector.paused():
            from halograph.tasks.run import run_task

        return run_task(graph, settings, folder)
    from halograph.tasks.embed.run import run_embedding

    assert graph is not None
    assert isinstance(settings, EmbedSettings)
    return run_embedding(graph, settings, folder)
