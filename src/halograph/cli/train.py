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

_OF_LABELS = ("label", "label_kind", "unlabelled", "split")  # With --labels, they are its.
_OF_ALL_FILES = ("encoding", "decimal")


@flags_of(Settings, but=["weight", "label"])
@flags_of(ImportOptions)
def train(
    graph: Annotated[
        Path | None,
        typer.Argument(
            help="A store, or a schema or edges to import first.", metavar="[STORE|SCHEMA|EDGES]"
        ),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train on a synthetic graph.")] = False,
    out: running.Out = None,
    overwrite: running.Overwrite = False,
    **given: Any,
) -> None:
    """Train a model to predict labels or links, and write its results by the nodes' ids."""
    from halograph.importing.schema.parsing import schema_file
    from halograph.store.format import is_store

    settings = from_flags(Settings, given | {"weight": None, "label": None})
    options = from_flags(ImportOptions, given)
    is_imported = graph is None or is_store(graph)
    is_edges = graph is not None and not is_imported and schema_file(graph) is None
    if options.weight == "" and is_imported:  # They are read already.
        settings, options = settings.changed(weight=""), replace(options, weight=None)
    reading = ImportOptions()
    if settings.labels is not None:
        settings = settings.changed(label=options.label)
        reading = from_flags(ImportOptions, {n: given[n] for n in _OF_LABELS + _OF_ALL_FILES})
        taken = _OF_LABELS if is_edges else _OF_LABELS + _OF_ALL_FILES
        options = from_flags(ImportOptions, vars(options) | dict.fromkeys(taken))
    elif options.split == "" and not is_edges:  # For a set's own labels.
        reading, options = ImportOptions(split=""), replace(options, split=None)
    if demo or (is_edges and options.time is None):  # No label will have a time.
        settings.check_batches(timed=False)
    if (demo and graph) or not (demo or graph or settings.sampler):
        raise HalographError(
            "Give one graph to train on: a store, a file of edges, --sampler or --demo."
        )
    if graph is not None:
        source = running.graph_input(graph, options, settings.valid_from)
    else:
        running.refuse_reading(options, "--demo reads none" if demo else "samplers have a store")
        source = _make_demo if demo else None
    labels = None if settings.labels is None else Path(settings.labels)
    running.run(source, settings, out, overwrite, graph, options.nodes, labels, reading=reading)


def _make_demo(path: Path) -> None:
    from halograph.tasks.demo import build_demo

    print("Demo: this graph is synthetic, with planted communities.", flush=True)
    build_demo(path)
