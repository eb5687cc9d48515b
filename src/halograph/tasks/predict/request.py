"""What is asked for, checked against the run before any worker starts. It needs no torch."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from halograph.base.errors import HalographError
from halograph.cluster import collector
from halograph.cluster.launch import launch
from halograph.importing.importer import rereadable
from halograph.importing.options import ImportOptions
from halograph.importing.readers.parts import list_parts
from halograph.runs import run_folder, staging
from halograph.runs.snapshot import Snapshot
from halograph.store.format import is_store
from halograph.store.graph import Graph
from halograph.tasks.predict import drift, graphs
from halograph.tasks.predict.recoding import recode, wanted_encodings
from halograph.tasks.train import leads


@dataclass(frozen=True)
class Links:
    """A file of links or triples to score."""

    path: Path
    options: ImportOptions = field(default_factory=ImportOptions)  # Those given for this file.
    like: ImportOptions = field(default_factory=ImportOptions)  # The graph's, which may suit it.
    prefixes: Sequence[str] = ("", "")  # Of the graph's sources and targets, if of two kinds.


@dataclass(frozen=True)
class Request:
    run: Snapshot
    out: Path
    graph: Graph | None  # None for an embedding run, and where only rank 0 has imported it.
    embeddings: bool = False
    links: Links | None = None
    all_edges: bool = False


def predict(
    folder: Path,
    source: Path | None,
    out: Path,
    options: ImportOptions,
    *,
    embeddings: bool = False,
    links: Path | None = None,
    all_edges: bool = False,
    allow_drift: bool = False,
    overwrite: bool = False,
    **launching: Any,
) -> int | None:
    """Write `out`, and return its rows; None unless this process leads."""
    run = Snapshot(folder)
    _check(run.summary, source, out, embeddings, links)
    files = None if source is None or is_store(source) else source
    inputs = _files_of(source, links, options.nodes) if leads() else []
    output = staging.output(out, overwrite=overwrite, inputs=inputs)
    with output if leads() else nullcontext(out) as draft:
        own = None if run.summary["task"] == "embed" else graphs.own_graph(run)
        reading = run.summary.get("reading") or (own._store.origin if own else {})
        if files is None:
            graph = Graph(source) if source else graphs.require_own(run, own)
        elif leads():
            graph = graphs.import_as_run(files, draft.parent, options, run.summary, reading)
        else:
            graph = None
        if graph is not None and (wanted := wanted_encodings(graph._store, reading)):
            graph = recode(graph._store, wanted, draft.parent / "recoded") if leads() else None
        if graph is not None and source is not None and leads():
            _compare(graph, run, own, reading, allow_drift)
        asked = None
        if links is not None:
            path = rereadable(links, draft.parent) if leads() else links
            like = graphs.edge_options(options if files else ImportOptions(), reading)
            prefixes = (graph._store.origin if graph else reading).get("id_prefixes", ("", ""))
            asked = Links(path, ImportOptions() if files else options, like, prefixes)
        request = Request(run, draft, graph, embeddings, asked, all_edges)
        return launch(_work, request, seed=run.summary["settings"]["seed"], **launching)


def ids_in(run: Snapshot, name: str) -> pa.Array:
    """Those of one of the run's tables."""
    with run.file(name) as path:
        try:
            return pq.read_table(path, columns=["id"])["id"].combine_chunks()
        except (OSError, pa.ArrowException) as error:
            raise HalographError(f"{path} is damaged or gone: {error}") from None


def _work(request: Request) -> int:
    with collector.paused():
        from halograph.tasks.predict.run import run_prediction

    return run_prediction(request)


def _check(
    summary: dict[str, Any], source: Path | None, out: Path, embeddings: bool, links: Path | None
) -> None:
    if out.suffix.lower() not in (".parquet", ".csv"):
        raise HalographError(f"--out must end in .parquet or .csv, not {out.name!r}.")
    if leads() and not out.parent.is_dir():
        raise HalographError(f"The folder {out.parent} does not exist. Choose another --out.")
    if links and (embeddings or summary["task"] == "node"):
        raise HalographError(
            "--links needs a run of `embed` or `--task link`, and no --embeddings."
        )
    if source and summary["task"] == "embed":
        raise HalographError(
            "A run of `embed` has vectors for its own nodes only, so it takes no graph. For a "
            "newer one, run `halograph embed` with --warm-start."
        )


def _files_of(*sources: Path | None) -> list[Path]:
    """These, and the parts of any that are folders or patterns."""
    files = [source for source in sources if source is not None]
    for source in files.copy():
        with suppress(HalographError):  # Reading it will say what is wrong.
            files += list_parts(source)
    return files


def _compare(
    graph: Graph, run: Snapshot, own: Graph | None, reading: dict[str, Any], allow_drift: bool
) -> None:
    store, summary = graph._store, run.summary
    store.verify()
    drift.check_fits(store, summary, reading)
    if store.fingerprint == summary["graph"]["fingerprint"]:
        return
    if own is not None:
        own._store.verify()
    names = (run_folder.PREDICTIONS, run_folder.EMBEDDINGS)
    run_ids = cache(partial(ids_in, run, names[summary["task"] == "link"]))
    problems = [*drift.find_drift(store, summary, reading, own._store if own else None, run_ids)]
    if problems and not allow_drift:
        raise HalographError(f"{' '.join(problems)} To predict all the same, add --allow-drift.")
    for note in problems + drift.describe_gaps(store):
        print(f"Note: {note}")
