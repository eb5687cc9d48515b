"""One worker's part in a training run, whatever the task and the mode."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halograph.base.atomic import replacing
from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.importing.writing.both_ways import is_default
from halograph.models.forward import calibrate
from halograph.models.node_model import attach_vectors
from halograph.runs import export, provenance, run_folder
from halograph.runs.resuming import Checkpoints
from halograph.runs.settings import EMBED_DIM, Settings
from halograph.runtime.context import current_runtime
from halograph.sampling.requests import GraphMetadata, Links, Names, Source
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import write_rows, write_tables
from halograph.store.format import SPLITS
from halograph.store.graph import Graph
from halograph.tasks import recipe, splits
from halograph.tasks.link import LinkTask
from halograph.tasks.loop import Loop, require_finite
from halograph.tasks.modes import FullGraph, Mode, Sampled, compute_dtype, ids_of
from halograph.tasks.node import NodeTask
from halograph.tasks.progress import describe_resources, reporting
from halograph.tasks.summary import summarize
from halograph.tasks.train import check_trainable

_VECTOR_STD = 0.1


def run_task(graph: Graph | None, settings: Settings, folder: Path | None) -> dict[str, Any]:
    """Train as one of the workers, and return the summary. Only worker 0 is given a `folder`."""
    source = open_source(graph, settings.sampler, settings.sampler_timeout)
    metadata = source.metadata
    check_trainable(metadata.labels is not None, settings)
    if not (metadata.num_features or settings.embed_dim):
        settings = replace(settings, embed_dim=EMBED_DIM)
    if not settings.embed_dim and (settings.warm_start or settings.storage != Settings.storage):
        raise HalographError("--warm-start and --storage are for learnt vectors. Add --embed-dim.")
    identity = run_folder.identify(metadata)
    checkpoints = Checkpoints(folder, settings, identity)
    settings = checkpoints.settings
    if settings.both_ways is None:
        both_ways = is_default(metadata.direction, settings.task)
        settings = checkpoints.settings = replace(settings, both_ways=both_ways)
    split, start = splits.for_training(source, settings.task, checkpoints, folder)
    if graph is None or settings.fanouts:
        mode: Mode = Sampled(graph, source, settings, split)
    else:
        mode = FullGraph(graph, source, settings, split, _earlier_placement(metadata, settings))
    shard = mode.shard if isinstance(mode, FullGraph) else None
    task = (LinkTask if settings.task == "link" else NodeTask)(mode, settings)
    inputs = metadata.num_features + (settings.embed_dim or 0)
    arguments = recipe.model_arguments(
        settings, inputs, task.outputs, metadata.relations, weighted=metadata.weighted
    )
    model = recipe.make_model(arguments, settings, dtype := compute_dtype(source))
    if folder is not None:
        _announce(source, settings, task, split)
    if shard is not None and settings.rebalances and not (settings.placement or checkpoints.latest):
        with recipe.dense_precision(settings.precision):
            calibrate(model, shard, settings.embed_dim or 0, settings.task)
    if settings.embed_dim:
        size, storage = (metadata.num_nodes, settings.embed_dim), settings.storage
        vectors = ShardedEmbedding(*size, storage=storage, std=_VECTOR_STD, dtype=dtype)
        attach_vectors(model, vectors)
        if start is not None:
            start.fill(vectors, ids_of(source))

    validate = (lambda: task.validate(model)) if task.sizes["valid"] else None
    is_outdated = isinstance(task, LinkTask) and splits.predates_splits(checkpoints)
    if task.labels and task.labels.get("at_least_one"):  # Which came with that option.
        is_outdated = checkpoints.predates("both_ways")
    loop = Loop(model, task.training_epoch(model), validate, settings, checkpoints, shard)
    first_epoch = loop.fit.epochs + 1
    with recipe.dense_precision(settings.precision):
        if is_outdated:  # Its best epoch was scored against other negatives, or by another rule.
            loop.rescore()
        with reporting(folder, settings, task.metric, loop.fit.epochs) as report:
            result = loop.run(report)
        with torch.no_grad():
            out = mode.outputs(model)
    require_finite(group.all_reduce(out.sum(dtype=torch.float64)).item(), "final output")
    scores = {name: task.scores(out, name) for name in SPLITS if task.sizes[name]}
    loop.require_no_blow_up(scores["train"].loss)  # The kept epoch may lie within a spike.

    described, weights = recipe.portable(model, arguments, task.output_scale)
    if group.all_reduce_any(folder is not None):
        place = folder or Path()  # All workers take part in writing, but only one opens files.
        ids, marked = ids_of(source), provenance.writer_in(folder)
        # The model comes first, in case the disk has no room for the rest.
        group.on_first_worker(lambda: export.write_weights(place / run_folder.WEIGHTS, weights))
        if model.vectors is not None:
            write_tables(place / run_folder.VECTORS, model.vectors._as_tables(ids), marked)
        if isinstance(task, NodeTask):
            task.write(place, out)
        else:
            columns = {"embedding": out}
            write_rows(place / run_folder.EMBEDDINGS, mode.nodes, ids, columns, writer_of=marked)
        if any(map(settings.traces, range(first_epoch, result.epochs + 1))):
            loop.trace.write(place / run_folder.TRACE)
        elif settings.trace and folder is not None:
            print(f"Note: epoch {settings.trace} did not run, so there is no trace.")
    if folder is not None and shard is not None:
        with replacing(folder / run_folder.PLACEMENT) as file:
            np.save(file, shard.placement)

    on_gpu, kernels = group.device().type != "cpu", current_runtime().kernel_choices
    types = source.ask(Names(0, 0)).get("type_values")
    return {
        "task": settings.task,
        **summarize(task, scores, result, settings),
        "split": split.summary(),
        **(task.structure if isinstance(task, LinkTask) else {}),
        "moves": 0 if shard is None else shard.version,
        "kernels": group.all_gather_json(kernels.summary()) if on_gpu else None,
        "model": described | {"both_ways": settings.both_ways},
        "graph": identity,
        "edge_types": None if types is None else types.to_pylist(),
        "labels": task.labels,
    }


def _earlier_placement(metadata: GraphMetadata, settings: Settings) -> np.ndarray | None:
    if settings.placement is None or group.rank() > 0:  # Only one machine needs the run folder.
        return None
    run = Path(settings.placement)
    return run_folder.read_placement(run, metadata.fingerprint, group.num_workers())


def _announce(
    source: Source, settings: Settings, task: NodeTask | LinkTask, split: splits.RunSplit
) -> None:
    metadata = source.metadata
    graph = f"{metadata.num_nodes:,} nodes, {metadata.num_edges:,} edges"
    graph += f", {metadata.num_features:,} features"
    if task.labels:
        outputs = {"class": "classes", "multilabel": "labels", "regression": "regression targets"}
        graph += f", {task.outputs:,} {outputs[task.labels['kind']]}"
    lines = [
        f"Graph: {graph}",
        split.describe(task.sizes, task.unit),
        f"Model: {settings.model}, layers {settings.layers}, hidden {settings.hidden}; "
        + describe_resources(),
    ]
    if settings.both_ways:
        lines.append("Messages: both ways along each edge. For one way, add --no-both-ways.")
    elif metadata.direction != "mutual":
        lines.append("Messages: from source to target. To pass them back too, add --both-ways.")
    if isinstance(task, LinkTask):
        score = "that depends on direction" if task.directed else "that is the same both ways"
        sides = "; the graph is bipartite, so negatives join its two sides" * task.bipartite
        lines.append(f"Links: a score {score}{sides}")
    elif split.edges is not None:
        held_out = source.ask(Links(0, split.edges, np.empty(0, np.int64)))["sizes"][1:].sum()
        lines.append(
            f"Edges: {held_out:,} are held out by the graph's edge split, and carry no messages. "
            "To use them, import it with --edge-split ''."
        )
    if settings.embed_dim:
        lines.append(f"Vectors: {settings.embed_dim} learnt numbers for each node")
    if settings.fanouts:
        lines.append(f"Batches: {settings.batch_size:,} {task.unit}, neighbours {settings.fanouts}")
    if not task.sizes["valid"]:
        lines.append(
            f"Note: without validation {task.unit}, all epochs run and the last weights stay."
        )
    print("\n".join(lines), flush=True)
