"""One worker's part in a prediction."""

from dataclasses import fields
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.embedding.table import ShardedEmbedding
from halograph.models.node_model import NodeModel, attach_vectors
from halograph.models.pair_score import pair_scores
from halograph.models.scoring import KnowledgeModel
from halograph.nn.parallelize import parallelize
from halograph.runs import run_folder
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.provenance import Provenance
from halograph.runs.settings import Settings
from halograph.sampling.sources import open_source
from halograph.sharded.parquet import as_they_are, write_rows, write_tables
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.tasks import recipe, splits
from halograph.tasks.loop import require_finite
from halograph.tasks.modes import FullGraph, Mode, Sampled, compute_dtype
from halograph.tasks.objectives import of_run
from halograph.tasks.predict.links import write_scores
from halograph.tasks.predict.request import Request, ids_in
from halograph.tasks.predict.spreadsheet import writer_for


@torch.no_grad()
def run_prediction(request: Request) -> int:
    """Returns the rows that worker 0 wrote."""
    summary = request.run.summary
    group.require_same("runs", request.run.identity, "Give every machine the same run.")
    if summary["task"] == "embed":
        return _from_vectors(request)
    with machine.reading(request.graph) as graph:
        assert graph is not None
        return _on_graph(request, graph)


def _on_graph(request: Request, graph: Graph) -> int:
    summary = request.run.summary
    settings = _settings(summary)
    source, ids = open_source(graph, None, settings.sampler_timeout), graph._store.ids()
    # The embeddings of a run from before splits were stored have always come from all edges.
    all_edges = request.all_edges or not (request.links or "split" in summary)
    split = splits.RunSplit() if all_edges else splits.for_prediction(request.run, source)
    mode: Mode = (
        Sampled(graph, source, settings, split)
        if settings.fanouts
        else FullGraph(graph, source, settings, split, None)
    )
    model = _load_model(request, graph._store, compute_dtype(source))
    with recipe.dense_precision(settings.precision):
        out = mode.outputs(model)
    require_finite(group.all_reduce(out.sum(dtype=torch.float64)).item(), "output")
    if request.links is not None:

        def score(ends: np.ndarray, _: np.ndarray) -> dict[str, Tensor]:
            scores = pair_scores(*mode.rows(out, ends), directed=summary.get("directed", False))
            return {"score": scores, "probability": scores.sigmoid()}

        return write_scores(request.links, request.out, ids, None, score)
    encode: Any = lambda out: as_they_are(embedding=out)  # noqa: E731
    if summary["task"] == "node" and not request.embeddings:
        encode = of_run(summary["labels"]).columns
    mark = Provenance.of_run(request.run, omits_edges=_omits_edges(summary, graph, all_edges))
    writer = writer_for(request.out, mark.writer)
    write_rows(request.out, mode.nodes, ids, {"out": out}, encode, writer)
    return len(ids)


def _omits_edges(summary: dict[str, Any], graph: Graph, all_edges: bool) -> bool:
    """Whether edges carry messages that the run's split has not as trained on."""
    is_link = summary["task"] == "link"
    holds_out = is_link or summary.get("split", {}).get("holds_out_edges", False)
    lists_edges = is_link or summary["settings"].get("embed_dim")
    is_own = graph._store.fingerprint == summary["graph"]["fingerprint"]
    return bool(all_edges and holds_out) or not (lists_edges and is_own)


def _settings(summary: dict[str, Any]) -> Settings:
    """The run's, without those of its hardware. Runs from before `both_ways` went one way."""
    known = {field.name for field in fields(Settings)}
    known -= {"device", "sampler", "storage", "tensorboard", "trace", "placement"}
    given = {name: value for name, value in summary["settings"].items() if name in known}
    given.setdefault("both_ways", False)
    return Settings(**given)


def _load_model(request: Request, store: Store, dtype: torch.dtype) -> NodeModel:
    run, summary = request.run, request.run.summary
    with run.file(run_folder.WEIGHTS) as path:
        try:
            # Read whole, since a map would follow a file that is written over.
            weights = safetensors.torch.load(path.read_bytes())
            if "num_relations" in summary["model"]["arguments"]:
                order = _relations(summary, store)
                weights = {k: w[order] if w.dim() == 3 else w for k, w in weights.items()}
            model = recipe.restore(summary, weights, dtype)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise HalographError(f"{path} is damaged or gone: {error}") from None
    if request.embeddings and summary["task"] == "node":
        model.architecture.drop_last_layer()
    model = parallelize(model).eval()
    if width := summary["settings"].get("embed_dim"):
        vectors = ShardedEmbedding(store.num_nodes, width, std=0, dtype=dtype)
        attach_vectors(model, vectors)
        with run.file(run_folder.VECTORS) as path:
            known = vectors.warm_start(path, store.ids())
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
    run, given = request.run, request.run.summary["settings"]
    settings = EmbedSettings(model=given["model"], dim=given["dim"])
    ids = ids_in(run, run_folder.EMBEDDINGS)
    names = None if settings.walks else ids_in(run, run_folder.RELATIONS)
    model = (
        None
        if names is None
        else KnowledgeModel(settings.model, len(ids), len(names), settings.dim, settings.storage)
    )
    table = model.entities if model else ShardedEmbedding(len(ids), settings.dim, std=0)
    with run.file(run_folder.EMBEDDINGS) as path:
        table._read(path, ids)
    if request.links is None:
        writer = writer_for(request.out, Provenance.of_run(run).writer)
        write_tables(request.out, table._as_tables(ids), writer)
        return len(ids)
    if model is not None:
        with run.file(run_folder.RELATIONS) as path:
            for half, column in enumerate(("embedding", "inverse")):
                model.relations._read(path, names, column, half * model.num_relations)

    def score(ends: np.ndarray, relations: np.ndarray) -> dict[str, Tensor]:
        head, tail = table(ends)
        if model is None:
            return {"score": pair_scores(head, tail, directed=False)}
        # The run ranks tails by the first, and heads by the second.
        forward, inverse = model.relations(np.stack([relations, relations + model.num_relations]))
        return {
            "score": model.score_each(model.query(head, forward), tail),
            "inverse_score": model.score_each(model.query(tail, inverse), head),
        }

    return write_scores(request.links, request.out, ids, names, score)
