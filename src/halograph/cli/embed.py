"""`halograph embed`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from halograph.cli import import_options as reading
from halograph.cli import running
from halograph.tasks.embed.settings import DEFAULTS, LOSSES, EmbedSettings


def _option(panel: str, name: str, text: str, metavar: str | None = None) -> Any:
    """Its help ends with its defaults."""
    models: dict[Any, list[str]] = {}
    for model, options in DEFAULTS.items():
        if name in options:
            models.setdefault(options[name], []).append(model)
    usual = "; ".join(f"{value} for {', '.join(names)}" for value, names in models.items())
    usual = str(*models) if len(models) == 1 else usual
    return running.option(panel, f"{text} By default {usual}.", metavar=metavar)


def embed(
    graph: Annotated[
        Path,
        typer.Argument(
            help="A store; edges or triples; or a folder with train, valid and test.",
            metavar="STORE|EDGES",
        ),
    ],
    model: Annotated[
        str, typer.Option(help="Of triples, or of walks.", metavar="|".join(DEFAULTS))
    ] = EmbedSettings.model,
    out: running.Out = None,
    overwrite: running.Overwrite = False,
    npy: Annotated[bool, typer.Option("--npy", help="Also write embeddings.npy.")] = False,
    dim: Annotated[int | None, _option("Training", "dim", "Numbers for each node.")] = None,
    epochs: Annotated[
        int | None, _option("Training", "epochs", "The most passes, or the walks from each node.")
    ] = None,
    lr: Annotated[float | None, _option("Training", "lr", "Adagrad's learning rate.")] = None,
    batch_size: Annotated[
        int | None, _option("Training", "batch_size", "Triples or walks, on all workers together.")
    ] = None,
    negatives: Annotated[
        int | None,
        _option("Training", "negatives", "For a batch of triples, or a context in a walk."),
    ] = None,
    seed: running.Seed = 0,
    warm_start: running.WarmStart = None,
    loss: Annotated[str | None, _option("Triples", "loss", "The loss.", "|".join(LOSSES))] = None,
    regularization: Annotated[
        float | None, _option("Triples", "regularization", "The weight of the N3 penalty.")
    ] = None,
    margin: Annotated[float | None, _option("Triples", "margin", "Of --loss adversarial.")] = None,
    eval_every: Annotated[
        int | None, _option("Triples", "eval_every", "Epochs between validations.")
    ] = None,
    patience: Annotated[
        int | None, _option("Triples", "patience", "Epochs without a better validation. 0: no end.")
    ] = None,
    walk_length: Annotated[int | None, _option("Walks", "walk_length", "Nodes in a walk.")] = None,
    window: Annotated[
        int | None, _option("Walks", "window", "The most steps to a context.")
    ] = None,
    p: Annotated[float | None, _option("Walks", "p", "node2vec returns by 1/p.")] = None,
    q: Annotated[float | None, _option("Walks", "q", "node2vec moves away by 1/q.")] = None,
    workers: running.Workers = None,
    threads: running.Threads = None,
    device: running.Device = EmbedSettings.device,
    storage: running.Storage = EmbedSettings.storage,
    source: reading.Source = None,
    target: reading.Target = None,
    weight: reading.Weight = None,
    edge_type: reading.EdgeType = None,
    undirected: reading.Undirected = False,
    header: reading.Header = None,
) -> None:
    """Learn a vector for each node, from a knowledge graph's triples or from random walks."""
    given = locals().copy()
    settings = running.from_options(EmbedSettings, given)

    from halograph.store.importing import ImportOptions, holds_arrays
    from halograph.tasks import run_folder

    options = running.from_options(ImportOptions, given)
    usual = {"undirected": True} if settings.walks else {"triples": not holds_arrays(graph)}
    origin = running.origin_of(graph, options, **usual)
    running.run(origin, settings, out or run_folder.fresh_path(model), overwrite, graph)
