"""`halograph train`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from halograph.cli import import_options as reading
from halograph.cli import running
from halograph.errors import HalographError
from halograph.tasks.settings import (
    BALANCES,
    BATCH_SIZE,
    DEFAULT_HEADS,
    MODELS,
    NORMS,
    PRECISIONS,
    TASKS,
    Settings,
)

if TYPE_CHECKING:
    from halograph.store.importing import ImportOptions
    from halograph.tasks.train import Origin


_model, _training = partial(running.option, "Model"), partial(running.option, "Training")
_sampling, _hardware = partial(running.option, "Mini-batches"), partial(running.option, "Hardware")


def train(
    graph: Annotated[
        Path | None,
        typer.Argument(help="A store, or edges to import first.", metavar="[STORE|EDGES]"),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train on a synthetic graph.")] = False,
    out: running.Out = None,
    overwrite: running.Overwrite = False,
    task: Annotated[
        str, typer.Option(help="Predict labels of nodes, or links.", metavar="|".join(TASKS))
    ] = Settings.task,
    model: Annotated[str, _model("The kind of layer.", metavar="|".join(MODELS))] = Settings.model,
    layers: Annotated[
        int | None, _model("Graph layers. By default 2; 10 for appnp and 8 for gcn2.")
    ] = None,
    hidden: Annotated[int, _model("The width between layers.")] = Settings.hidden,
    embed_dim: Annotated[
        int | None, _model("Learn a vector for each node, beside any features. Without them, 64.")
    ] = None,
    heads: Annotated[
        int | None, _model(f"Of attention, which share the width. By default {DEFAULT_HEADS}.")
    ] = None,
    norm: Annotated[
        str, _model("After each hidden layer.", metavar="|".join(NORMS))
    ] = Settings.norm,
    residual: Annotated[
        bool,
        typer.Option("--residual", help="Add each layer to its input.", rich_help_panel="Model"),
    ] = False,
    dropout: Annotated[float, _model("Dropout between layers.")] = Settings.dropout,
    input_dropout: Annotated[float, _model("Dropout on the features.")] = Settings.input_dropout,
    attention_dropout: Annotated[float, _model("Dropout on attention weights.")] = 0.0,
    metric: Annotated[
        str | None, _training("For classes: accuracy, or roc_auc if there are two.")
    ] = None,
    lr: Annotated[float, _training("Adam's learning rate.")] = Settings.lr,
    weight_decay: Annotated[
        float | None, _training("Adam's L2 penalty. By default 0.0005; 0 for links.")
    ] = None,
    epochs: Annotated[int, _training("The most epochs to run.")] = Settings.epochs,
    eval_every: Annotated[int, _training("Epochs between validations.")] = Settings.eval_every,
    patience: Annotated[
        int, _training("Stop after this many epochs without a better validation. 0: never.")
    ] = Settings.patience,
    seed: running.Seed = Settings.seed,
    warm_start: running.WarmStart = None,
    negatives: Annotated[int, _training("For each edge of --task link.")] = Settings.negatives,
    num_neighbors: Annotated[
        str | None,
        _sampling(
            "Train on batches, with so many neighbours per layer. -1: all.", metavar="15,10,5"
        ),
    ] = None,
    batch_size: Annotated[
        int | None, _sampling(f"Nodes or edges, on all workers together. By default {BATCH_SIZE}.")
    ] = None,
    draw_by_weight: Annotated[
        bool, _sampling("Draw neighbours by edge weight.", "--draw-by-weight")
    ] = False,
    sampler: Annotated[
        list[str] | None,
        _sampling("A `halograph sampler` to ask. Repeat it for several.", metavar="HOST:PORT"),
    ] = None,
    sampler_timeout: Annotated[
        float, _sampling("Seconds for a batch to arrive, retries included.")
    ] = Settings.sampler_timeout,
    workers: running.Workers = None,
    threads: running.Threads = None,
    device: running.Device = Settings.device,
    storage: running.Storage = Settings.storage,
    memory: Annotated[
        str | None,
        _hardware("A budget for each worker, as in 8G. By default none.", metavar="SIZE"),
    ] = None,
    precision: Annotated[
        str,
        _hardware("Of activations. Weights and sums keep 32 bits.", metavar="|".join(PRECISIONS)),
    ] = Settings.precision,
    balance: Annotated[
        str, _hardware("Move nodes by measured times, or never.", metavar="|".join(BALANCES))
    ] = Settings.balance,
    placement: Annotated[
        str | None, _hardware("Start from the placement that this run ended with.", metavar="RUN")
    ] = None,
    trace: Annotated[
        str | None, _hardware("Write trace.json for these epochs, as in 3,10-12.", metavar="EPOCHS")
    ] = None,
    nodes: reading.Nodes = None,
    label: reading.Label = None,
    label_kind: reading.LabelKind = None,
    unlabelled: reading.Unlabelled = None,
    features: reading.Features = None,
    split: reading.Split = None,
    id: reading.Id = None,
    source: reading.Source = None,
    target: reading.Target = None,
    weight: reading.Weight = None,
    edge_type: reading.EdgeType = None,
    triples: reading.Triples = False,
    undirected: reading.Undirected = False,
    header: reading.Header = None,
    unknown_nodes: reading.UnknownNodes = reading.UnknownNodesChoice.ERROR,
    decimal: reading.Decimal = None,
    scale: reading.Scale = False,
) -> None:
    """Train a model to predict labels or links, and write its results by the nodes' ids."""
    given = locals().copy()
    settings = running.from_options(Settings, given)

    from halograph.store.importing import ImportOptions
    from halograph.tasks import run_folder

    origin = _choose_origin(graph, demo, settings, running.from_options(ImportOptions, given))
    out = out or run_folder.fresh_path("demo" if demo else model)
    running.run(origin, settings, out, overwrite, graph, nodes)


def _choose_origin(
    graph: Path | None, demo: bool, settings: Settings, options: "ImportOptions"
) -> "Origin":
    from halograph.tasks.demo import build_demo

    def make_demo(path: Path) -> None:
        print("Demo: this graph is synthetic, with planted communities.", flush=True)
        build_demo(path)

    if (demo and graph) or not (demo or graph or settings.sampler):
        raise HalographError(
            "Give one graph to train on: a store, a file of edges, --sampler or --demo."
        )
    if graph is not None:
        return running.origin_of(graph, options)
    running.refuse_reading(options, "--demo reads none" if demo else "samplers have a store")
    return make_demo if demo else None
