"""`halograph import`."""

from pathlib import Path
from typing import Annotated

import typer

from halograph.amounts import read_bytes
from halograph.cli import import_options as reading
from halograph.cli.info import describe
from halograph.cli.running import from_options, import_progress, tidy_exit


def import_(
    edges: Annotated[
        Path,
        typer.Argument(
            help="A graph's file or folder, a folder of parts, or a quoted pattern.",
            metavar="EDGES",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The store's folder.", metavar="STORE")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that store.")] = False,
    memory: Annotated[
        str | None,
        typer.Option(help="A budget, as in 4G. By default most that is free.", metavar="SIZE"),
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
    """Turn a graph's files into a store, and say what was understood."""
    given = locals().copy()
    from halograph.store.importing import ImportOptions, import_files
    from halograph.store.summary import summarize

    options = from_options(ImportOptions, given)
    budget = None if memory is None else read_bytes(memory, "--memory")
    with tidy_exit(), import_progress():
        graph = import_files(edges, out, options, overwrite=overwrite, memory=budget)
    print(describe(summarize(graph._store)))
