"""`halograph embed`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from halograph.cli import running
from halograph.cli.flags import flags_of, from_flags
from halograph.importing.options import ImportOptions
from halograph.runs.embed_settings import EmbedSettings

_READING = ["source", "target", "weight", "edge_type", "edge_split", "edge_exists", "graph_id"]
_READING += ["bipartite", "adjacency", "undirected", "directed", "header", "encoding"]


@flags_of(EmbedSettings, but=["memory"])
@flags_of(ImportOptions, only=_READING)
def embed(
    graph: Annotated[
        Path,
        typer.Argument(
            help="A store; edges or triples; or a folder with train, valid and test.",
            metavar="STORE|EDGES",
        ),
    ],
    out: running.Out = None,
    overwrite: running.Overwrite = False,
    **given: Any,
) -> None:
    """Learn a vector for each node, from a knowledge graph's triples or from random walks."""
    settings, options = from_flags(EmbedSettings, given), from_flags(ImportOptions, given)

    from halograph.importing.importer import holds_arrays

    if settings.walks:
        usual = {"undirected": not options.directed}
    else:
        usual = {"triples": not holds_arrays(graph)}
    running.run(running.graph_input(graph, options, None, **usual), settings, out, overwrite, graph)
