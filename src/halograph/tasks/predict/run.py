"""One worker's part in a prediction."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.embedding import files
from halograph.embedding.table import ShardedEmbedding
from halograph.errors import HalographError
from halograph.nn.parallelize import parallelize
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import as_they_are, write_rows, write_tables
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.tasks import recipe, run_folder
from halograph.tasks.embed.scoring import KnowledgeModel
from halograph.tasks.embed.settings import EmbedSettings
from halograph.tasks.loop import require_finite
from halograph.tasks.models import NodeModel
from halograph.tasks.modes import FullGraph, Mode, Sampled, compute_dtype
from halograph.tasks.objectives import of_run
from halograph.tasks.predict.links import write_scores
from halograph.tasks.predict.request import Request
from halograph.tasks.predict.spreadsheet import writer_for
from halograph.tasks.settings import Settings


@torch.no_grad()
def run_prediction(request: Request) -> int:
    """Returns the rows that worker 0 wrote."""
    if request.summary["task"] == "embed":
        return _from_vectors(request)
    leaders_store = group.from_first_worker(request.store and str(request.store))
    graph, summary = Graph(request.store or leaders_store), request.summary
    settings = _settings(summary)
    source, ids = open_source(graph, None, settings.sampler_timeout), graph._store.ids()
    mode: Mode = (
        Sampled(graph, source, settings)
        if settings.fanouts
        else FullGraph(graph, source, settings, None)
    )
    model = _load_model(request, graph._store, settings, compute_dtype(source))
    with recipe.dense_precision(settings.precision):
        out = mode.outputs(model)
    require_finite(group.all_reduce(out.sum(dtype=torch.float64)).item(), "output")
    if request.links is not None:
        return write_scores(request, ids, None, _dots(lambda ends: mode.rows(out, ends)))
    encode: Any = lambda out: as_they_are(embedding=out)  # noqa: E731
    if summary["task"] == "node" and not request.embeddings:
        encode = of_run(summary["labels"]).columns
    write_rows(request.out, mode.nodes, ids, {"out": out}, encode, writer_for(request.out))
    return len(ids)


def _settings(summary: dict[str, Any]) -> Settings:
    """The run's, without those of its hardware and its task."""
    known = {field.name for field in fields(Settings)}
    known -= {"device", "sampler", "storage", "tensorboard", "trace", "placement"}
    known -= {"task", "negatives", "batch_size"}  # No edge is held out any longer.
    given = {name: value for name, value in summary["settings"].items() if name in known}
    return Settings(**given)


def _load_model(
    request: Request, store: Store, settings: Settings, dtype: torch.dtype
) -> NodeModel:
    path = request.run / run_folder.WEIGHTS
    try:
        weights = safetensors.torch.load_file(path)
        if "num_relations" in request.summary["model"]["arguments"]:
            order = _relations(request.summary, store)
            weights = {k: w[order] if w.dim() == 3 else w for k, w in weights.items()}
        model = recipe.restore(request.summary, weights, dtype)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise HalographError(f"{path} is damaged or gone: {error}") from None
    if request.embeddings and request.summary["task"] == "node":
        model._drop_last_layer()
    model = parallelize(model).eval()
    if settings.embed_dim:
        model._vectors = ShardedEmbedding(store.num_nodes, settings.embed_dim, std=0, dtype=dtype)
        known = model._vectors.warm_start(request.run / run_folder.VECTORS, store.ids())
        if known < store.num_nodes and group.rank() == 0:
            print(f"Note: {store.num_nodes - known:,} new nodes have zeros as learnt vectors.")
    return model


def _relations(summary: dict[str, Any], store: Store) -> list[int]:
    """The run's number for each of this store's edge types."""
    theirs = summary["edge_types"] or range(summary["model"]["arguments"]["num_relations"])
    values = store.type_values()
    ours = range(store.num_types or 0) if values is None else values.to_pylist()
    numbers = {str(name): number for number, name in enumerate(theirs)}
    if new := [name for name in ours if str(name) not in numbers]:
        raise HalographError(f"The run never saw the edge type {new[0]!r}. Leave such edges out.")
    return [numbers[str(name)] for name in ours]


def _from_vectors(request: Request) -> int:
    given, path = request.summary["settings"], request.run / run_folder.EMBEDDINGS
    settings = EmbedSettings(model=given["model"], dim=given["dim"])
    ids = _ids_in(path)
    names = None if settings.walks else _ids_in(request.run / run_folder.RELATIONS)
    model = None if names is None else KnowledgeModel(settings, len(ids), len(names))
    table = model.entities if model else ShardedEmbedding(len(ids), settings.dim, std=0)
    files.warm_start(table, path, ids)
    if request.links is None:
        write_tables(request.out, files.as_tables(table, ids), writer_for(request.out))
        return len(ids)
    if model is None:
        return write_scores(request, ids, None, _dots(table))
    files.warm_start(model.relations, request.run / run_folder.RELATIONS, names)

    def score(ends: np.ndarray, relations: np.ndarray) -> Tensor:
        head, tail = table(ends)
        return model.score_each(model.query(head, model.relations(relations)), tail)

    return write_scores(request, ids, names, score)


def _ids_in(path: Any) -> pa.Array:
    try:
        return pq.read_table(path, columns=["id"])["id"].combine_chunks()
    except (OSError, pa.ArrowException) as error:
        raise HalographError(f"{path} is damaged or gone: {error}") from None


def _dots(rows_of: Callable[[np.ndarray], Tensor]) -> Callable[[np.ndarray, np.ndarray], Tensor]:
    return lambda ends, _: rows_of(ends).prod(0).sum(1)
