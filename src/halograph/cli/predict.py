"""`halograph predict`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from halograph.cli import import_options as reading
from halograph.cli import running
from halograph.errors import HalographError

_OF_LINKS = ("source", "target", "edge_type", "header")


def predict(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.", metavar="RUN")],
    out: Annotated[Path, typer.Option(help="A .parquet or .csv file.", metavar="FILE")],
    graph: Annotated[
        Path | None,
        typer.Argument(help="A newer graph. By default the run's own.", metavar="[STORE|EDGES]"),
    ] = None,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Write each node's hidden vector.")
    ] = False,
    links: Annotated[
        Path | None, typer.Option(help="Score these links or triples.", metavar="FILE")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    workers: running.Workers = None,
    threads: running.Threads = None,
    device: running.Device = "auto",
    timeout: running.Timeout = None,
    nodes: reading.Nodes = None,
    features: reading.Features = None,
    id: reading.Id = None,
    source: reading.Source = None,
    target: reading.Target = None,
    weight: reading.Weight = None,
    edge_type: reading.EdgeType = None,
    undirected: reading.Undirected = False,
    header: reading.Header = None,
    unknown_nodes: reading.UnknownNodes = reading.UnknownNodesChoice.ERROR,
    decimal: reading.Decimal = None,
) -> None:
    """Apply a run to its own graph or a newer one, and write the results by the nodes' ids."""
    given = locals().copy()
    from halograph.store.importing import ImportOptions, is_store
    from halograph.tasks.predict import request

    options = running.from_options(ImportOptions, given)
    unused = [f.name for f in fields(options) if not (links and f.name in _OF_LINKS)]
    if (graph is None or is_store(graph)) and (flags := options.given(*unused)):
        raise HalographError(f"{flags[0]} says how to read a graph's files. Give its edges too.")
    named = ("embeddings", "links", "overwrite", "workers", "threads", "device", "timeout")
    with running.tidy_exit():
        rows = request.predict(run, graph, out, options, **{name: given[name] for name in named})
    if rows is not None:
        print(f"Wrote {rows:,} rows to {out}")
