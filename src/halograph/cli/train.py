"""`halograph train`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from halograph.base.errors import HalographError
from halograph.cli import running
from halograph.cli.flags import flags_of, from_flags
from halograph.importing.options import ImportOptions
from halograph.runs.settings import Settings


@flags_of(Settings, but=["weight"])
@flags_of(ImportOptions)
def train(
    graph: Annotated[
        Path | None,
        typer.Argument(help="A store, or edges to import first.", metavar="[STORE|EDGES]"),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train on a synthetic graph.")] = False,
    out: running.Out = None,
    overwrite: running.Overwrite = False,
    **given: Any,
) -> None:
    """Train a model to predict labels or links, and write its results by the nodes' ids."""
    from halograph.store.format import is_store

    settings = from_flags(Settings, given | {"weight": None})
    options = from_flags(ImportOptions, given)
    if options.weight == "" and (graph is None or is_store(graph)):  # They are read already.
        settings, options = replace(settings, weight=""), replace(options, weight=None)
    if (demo and graph) or not (demo or graph or settings.sampler):
        raise HalographError(
            "Give one graph to train on: a store, a file of edges, --sampler or --demo."
        )
    if graph is not None:
        source = running.graph_input(graph, options)
    else:
        running.refuse_reading(options, "--demo reads none" if demo else "samplers have a store")
        source = _make_demo if demo else None
    running.run(source, settings, out, overwrite, graph, options.nodes)


def _make_demo(path: Path) -> None:
    from halograph.tasks.demo import build_demo

    print("Demo: this graph is synthetic, with planted communities.", flush=True)
    build_demo(path)
