"""One worker's part in an embedding run."""

from pathlib import Path
from typing import Any

from halograph.cluster import group
from halograph.runs import provenance, run_folder
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.resuming import Checkpoints
from halograph.sampling.sampler import Sampler
from halograph.sharded.parquet import write_tables
from halograph.store.format import SPLITS
from halograph.store.graph import Graph
from halograph.tasks import splits
from halograph.tasks.embed.triples import TriplesTask
from halograph.tasks.embed.walks import WalksTask
from halograph.tasks.loop import Loop
from halograph.tasks.progress import describe_resources, reporting
from halograph.tasks.summary import summarize


def run_embedding(graph: Graph, settings: EmbedSettings, folder: Path | None) -> dict[str, Any]:
    """Train as one of the workers, and return the summary. Only worker 0 is given a `folder`."""
    store = graph._store
    group.require_same_graph(store.fingerprint)
    source = Sampler(store)
    store.check_positions("source", store.source)
    identity = run_folder.identify(store)
    checkpoints = Checkpoints(folder, settings, identity)
    settings = checkpoints.settings
    kind = "walks" if settings.walks else "triples"
    split, start = splits.for_training(source, kind, checkpoints, folder)
    del source  # It may hold a code for each edge.
    task = (WalksTask if settings.walks else TriplesTask)(store, settings, split)
    if folder is not None:
        _announce(graph, settings, task, split)
    scored = task if isinstance(task, TriplesTask) else None
    if start is not None:
        start.fill(task.table, store.ids())
        if scored:
            scored.warm_start(start)

    validate = scored.validate if scored and task.sizes["valid"] else None
    loop = Loop(task.model, task.training_epoch(), validate, settings, checkpoints)
    with reporting(folder, settings, task.metric or "", loop.fit.epochs) as report:
        result = loop.run(report)
    scores = {name: scored.scores(name) for name in SPLITS[1:] if scored and task.sizes[name]}
    if group.all_reduce_any(folder is not None):
        place = folder or Path()  # All workers take part in writing, but only one opens files.
        tables = task.table._as_tables(store.ids())
        write_tables(place / run_folder.EMBEDDINGS, tables, provenance.writer_in(folder))
        if settings.npy:
            task.table.write(place / run_folder.EMBEDDINGS_NPY)
        if scored:
            scored.write_relations(place)
    return {
        "task": "embed",
        **summarize(task, scores, result, settings),
        "split": split.summary(),
        "graph": identity,
    }


def _announce(
    graph: Graph, settings: EmbedSettings, task: TriplesTask | WalksTask, split: splits.RunSplit
) -> None:
    store = graph._store
    lines = [f"Graph: {graph.num_nodes:,} nodes, {graph.num_edges:,} edges"]
    if isinstance(task, TriplesTask):
        lines[0] += f", {task.model.num_relations:,} relations"
        lines.append(split.describe(task.sizes, task.unit))
    elif not store.origin.get("undirected"):
        lines.append("Note: a walk goes from an edge's target to its source, and not back.")
    lines.append(f"Model: {settings.model}, dim {settings.dim}; {describe_resources()}")
    print("\n".join(lines), flush=True)
