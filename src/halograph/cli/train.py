"""`halograph train`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from halograph.cli import import_options as reading
from halograph.cli.info import describe
from halograph.cluster.job import DEVICES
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


def _model(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Model")


def _training(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training")


def _sampling(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Mini-batches")


def _hardware(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Hardware")


def train(
    graph: Annotated[
        Path | None,
        typer.Argument(help="A store, or edges to import first.", metavar="[STORE|EDGES]"),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train on a synthetic graph.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="The run folder. By default a new one under ./runs.", metavar="RUN"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run at --out, once this one is done.")
    ] = False,
    task: Annotated[
        str, typer.Option(help="Predict labels of nodes, or links.", metavar="|".join(TASKS))
    ] = Settings.task,
    model: Annotated[str, _model("The kind of layer.", "|".join(MODELS))] = Settings.model,
    layers: Annotated[
        int | None, _model("Graph layers. By default 2; 10 for appnp and 8 for gcn2.")
    ] = None,
    hidden: Annotated[int, _model("The width between layers.")] = Settings.hidden,
    heads: Annotated[
        int | None, _model(f"Of attention, which share the width. By default {DEFAULT_HEADS}.")
    ] = None,
    norm: Annotated[str, _model("After each hidden layer.", "|".join(NORMS))] = Settings.norm,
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
    seed: Annotated[int, _training("For weights, dropout and a drawn split.")] = Settings.seed,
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
    workers: Annotated[
        int | None, _hardware("Processes on all machines. By default 1, or torchrun's.")
    ] = None,
    threads: Annotated[
        int | None, _hardware("For each worker. By default its share of the cores.")
    ] = None,
    device: Annotated[str, _hardware("Where to compute.", "|".join(DEVICES))] = Settings.device,
    memory: Annotated[
        str | None, _hardware("A budget for each worker, as in 8G. By default none.", "SIZE")
    ] = None,
    precision: Annotated[
        str, _hardware("Of activations. Weights and sums keep 32 bits.", "|".join(PRECISIONS))
    ] = Settings.precision,
    balance: Annotated[
        str, _hardware("Move nodes by measured times, or never.", "|".join(BALANCES))
    ] = Settings.balance,
    placement: Annotated[
        str | None, _hardware("Start from the placement that this run ended with.", "RUN")
    ] = None,
    trace: Annotated[
        str | None, _hardware("Write trace.json for these epochs, as in 3,10-12.", "EPOCHS")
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
    undirected: reading.Undirected = False,
    header: reading.Header = None,
    unknown_nodes: reading.UnknownNodes = reading.UnknownNodesChoice.ERROR,
) -> None:
    """Train a model to predict labels or links, and write its results by the nodes' ids."""
    given = locals().copy()
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})

    from halograph.store.importing import ImportOptions
    from halograph.tasks import run_folder
    from halograph.tasks.train import leads, train

    options = ImportOptions(**{field.name: given[field.name] for field in fields(ImportOptions)})
    only_samplers = sampler and graph is None and not demo and options == ImportOptions()
    store = None if only_samplers else _choose_source(graph, demo, options)
    if not leads():
        train(store, settings, Path())
        return
    out = out or run_folder.fresh_path("demo" if demo else model)
    inputs = [path for path in (graph, nodes) if path is not None]
    with _tidy_exit():
        summary = train(store, settings, out, overwrite=overwrite, inputs=inputs)
    assert summary is not None
    _print_result(summary, out)


def _choose_source(graph: Path | None, demo: bool, options: "ImportOptions") -> "Origin":
    from halograph.store.importing import import_files, is_store
    from halograph.store.summary import summarize
    from halograph.tasks.demo import build_demo

    def make_demo(path: Path) -> None:
        print("Demo: this graph is synthetic, with planted communities.", flush=True)
        build_demo(path)

    def make_import(path: Path) -> None:
        print(f"Importing {graph}", flush=True)
        assert graph is not None
        imported = import_files(graph, path, options, overwrite=False)
        # The first line is the store's path, which changes when the run is done.
        print(describe(summarize(imported._store)).partition("\n")[2], end="\n\n", flush=True)

    if demo == (graph is not None):
        raise HalographError(
            "Give one graph to train on: a store, a file of edges, --sampler or --demo."
        )
    if graph is not None and not is_store(graph):
        return make_import
    if flags := options.given(*(field.name for field in fields(options))):
        reason = f"{graph} is a store already" if graph else "--demo reads none"
        raise HalographError(
            f"{flags[0]} says how to read files, but {reason}. "
            "Leave it out, or give the file of edges."
        )
    return graph or make_demo


@contextmanager
def _tidy_exit() -> Iterator[None]:
    """Let SIGTERM clear up as Ctrl-C does, and undo what a killed worker left on the terminal."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BaseException:
        if sys.stdout.isatty():
            Console().show_cursor()
            print()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_result(summary: dict[str, Any], out: Path) -> None:
    seconds = summary["seconds"] + summary["balancing_seconds"]
    print(
        f"Trained {summary['epochs']} epochs in {seconds:.1f} s, "
        f"and kept the weights of epoch {summary['best_epoch']}."
    )
    for name, split in summary["splits"].items():
        if summary[name] is None:
            print(f"{name:<5}  no {'edges' if 'edges' in split else 'labelled nodes'}")
            continue
        figures = {summary["metric"]: summary[name]} | split
        shown = (f"{k} {v:#.4g}" for k, v in figures.items() if k not in ("nodes", "edges", "loss"))
        print(f"{name:<5}  {'  '.join(shown)}")
    print(f"Run folder: {out}")
