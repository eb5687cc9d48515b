"""Predicting the labels of nodes, on the whole graph at once."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.kernels import choice
from halograph.sharded import reductions
from halograph.sharded.shard import Shard
from halograph.sharded.trace import Trace
from halograph.store.format import SPLITS, Store
from halograph.store.graph import Graph
from halograph.tasks import export, objectives, recipe, run_folder
from halograph.tasks.loop import Scores, fit, require_finite
from halograph.tasks.models import NodeModel, on_shard, select
from halograph.tasks.progress import reporting
from halograph.tasks.settings import MODELS, Settings


def train_nodes(graph: Graph, settings: Settings, folder: Path | None) -> dict[str, Any]:
    """Train as one of the workers, and return the summary. Only worker 0 is given a `folder`."""
    store = graph._store
    shard = Shard(graph, placement=_earlier_placement(store, settings))
    # Half precision is for storage: Adam's updates would vanish in it.
    shard.x = shard.x.to(torch.promote_types(shard.x.dtype, torch.float32))
    sizes = _count_splits(shard)
    objective = choose_objective(store, shard, settings)
    relations = store.num_types
    arguments = recipe.model_arguments(settings, graph.num_features, graph.num_classes, relations)
    model = recipe.make_model(arguments, settings, shard.x.dtype)
    weighted = store.edges("edge_weight") is not None
    edge_input = MODELS[settings.model].edge_input
    if weighted and edge_input == "edge_weight":
        _check_degrees(shard)
    if folder is not None:
        _announce(graph, settings, sizes, weighted)

    def validate() -> Scores:
        return objective.scores(on_shard(model, shard, shard.val_mask), shard.y[shard.val_mask])

    step, trace = training_step(model, shard, objective, settings), Trace()
    with reporting(folder, settings.epochs, objective.metric) as report:
        result = fit(
            model,
            step,
            validate if sizes["valid"] else None,
            settings,
            report,
            rebalance=lambda left: (
                settings.balance == "profile" and shard.rebalance(steps_left=left)
            ),
            trace=trace,
        )
    with torch.no_grad():
        out = on_shard(model, shard)
    require_finite(group.all_reduce(out.sum(dtype=torch.float64)).item(), "final output")
    scores = {
        name: objective.scores(out[mask], shard.y[mask])
        for name, mask in _masks(shard).items()
        if sizes[name]
    }

    on_gpu = not choice.on_numba(group.device())
    if group.anywhere(folder is not None):
        path = (folder or Path()) / run_folder.PREDICTIONS
        export.write_predictions(path, shard, out, objective.columns)
        if any(map(settings.traces, range(1, result.epochs + 1))):
            trace.write((folder or Path()) / run_folder.TRACE)
        elif settings.trace and folder is not None:
            print(f"Note: training stopped before epoch {settings.trace}, so there is no trace.")
    described, weights = recipe.portable(model, arguments, objective.output_scale())
    if folder is not None:
        np.save(folder / run_folder.PLACEMENT, shard.placement)
        export.write_weights(folder / run_folder.WEIGHTS, weights)
    return {
        "task": "node",
        "metric": objective.metric,
        **{name: scores[name].metric if name in scores else None for name in SPLITS},
        "splits": {name: _describe_split(sizes[name], scores.get(name)) for name in SPLITS},
        **asdict(result),
        "moves": shard.version,
        "kernels": group.all_gather_json(choice.summary()) if on_gpu else None,
        "settings": asdict(settings) | _resources(),
        "model": described
        | {
            "edge_weight": weighted and edge_input == "edge_weight",
            "edge_type": edge_input == "edge_type",
        },
        **_describe_graph(store),
    }


def training_step(
    model: NodeModel, shard: Shard, objective: objectives.Objective, settings: Settings
) -> Callable[[], torch.Tensor]:
    """A function that trains for one epoch and returns its loss, without waiting for a GPU."""
    optimizer = torch.optim.Adam(
        model.parameters(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True
    )

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        mask = shard.train_mask  # Read afresh: rows may move between epochs.
        losses = objective.losses(on_shard(model, shard, mask), select(shard, shard.y, mask))
        loss = reductions.mean(losses)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _earlier_placement(store: Store, settings: Settings) -> np.ndarray | None:
    if settings.placement is None or group.rank() > 0:  # Only one machine needs the run folder.
        return None
    run = Path(settings.placement)
    return run_folder.read_placement(run, store.fingerprint, group.num_workers())


def _check_degrees(shard: Shard) -> None:
    degree = torch.segment_reduce(
        shard.edge_weight, "sum", lengths=shard._adjacency.in_degree, unsafe=True
    )
    if len(negative := shard.n_id[degree < -1]):  # The added self-loop weighs one.
        raise HalographError(
            f"The weights of the edges into node {shard._store.ids()[int(negative[0])]} have a "
            "negative sum, whose square root this model would take. Use --model sage, or import "
            "the graph with other weights."
        )


def _masks(shard: Shard) -> dict[str, torch.Tensor]:
    return dict(zip(SPLITS, (shard.train_mask, shard.val_mask, shard.test_mask), strict=True))


def _count_splits(shard: Shard) -> dict[str, int]:
    """The labelled nodes in each split, on all workers."""
    counts = group.all_reduce(torch.stack([mask.sum() for mask in _masks(shard).values()]))
    sizes = dict(zip(SPLITS, counts.tolist(), strict=True))
    if not sizes["train"]:
        raise HalographError(
            "No labelled node is in the train split. Mark some as 'train' in the split column, "
            "or leave that column out to have a split drawn."
        )
    return sizes


def choose_objective(store: Store, shard: Shard, settings: Settings) -> objectives.Objective:
    assert store.labels is not None
    classes = store.labels.width if store.labels.kind == "class" else 0
    if settings.metric and (classes != 2 if settings.metric == "roc_auc" else not classes):
        needs = "two classes" if settings.metric == "roc_auc" else "classes"
        raise HalographError(f"--metric {settings.metric} needs labels of {needs}. Leave it out.")
    if store.labels.kind == "class":
        return objectives.Classes(store.label_values(), settings.metric or "accuracy")
    if store.labels.kind == "multilabel":
        return objectives.MultipleLabels(store.label_values())
    return objectives.Regression(shard.y[shard.train_mask])


def _announce(graph: Graph, settings: Settings, sizes: dict[str, int], weighted: bool) -> None:
    assert graph._store.labels is not None
    outputs = {"class": "classes", "multilabel": "labels", "regression": "regression targets"}
    drawn = "" if graph._store.nodes("split") is not None else f", drawn from seed {settings.seed}"
    lines = [
        f"Graph: {graph.num_nodes:,} nodes, {graph.num_edges:,} edges, {graph.num_features:,} "
        f"features, {graph.num_classes:,} {outputs[graph._store.labels.kind]}",
        "Split: " + ", ".join(f"{size:,} {name}" for name, size in sizes.items()) + drawn,
        f"Model: {settings.model}, layers {settings.layers}, hidden {settings.hidden}; "
        + ", ".join(f"{name} {value}" for name, value in _resources().items()),
    ]
    if weighted and MODELS[settings.model].edge_input != "edge_weight":
        lines.append(f"Note: {settings.model} ignores the graph's edge weights; gcn uses them.")
    if not sizes["valid"]:
        lines.append("Note: without validation nodes, all epochs run and the last weights stay.")
    print("\n".join(lines), flush=True)


def _resources() -> dict[str, Any]:
    return {
        "workers": group.num_workers(),
        "threads": torch.get_num_threads(),
        "device": group.device().type,
    }


def _describe_split(size: int, scores: Scores | None) -> dict[str, float]:
    return {"nodes": size} | ({"loss": scores.loss, **scores.details} if scores else {})


def _describe_graph(store: Store) -> dict[str, Any]:
    assert store.labels is not None
    values, types = store.label_values(), store.type_values()
    return {
        "graph": {
            "nodes": store.num_nodes,
            "edges": store.num_edges,
            "fingerprint": store.fingerprint,
        },
        "edge_types": None if types is None else types.to_pylist(),
        "labels": asdict(store.labels) | {"values": None if values is None else values.to_pylist()},
    }
