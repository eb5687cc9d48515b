"""What is asked for, checked against the run before any worker starts. It needs no torch."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from halograph.cluster import collector
from halograph.cluster.launch import launch
from halograph.errors import HalographError
from halograph.readers.options import ImportOptions
from halograph.store.format import Store, is_store
from halograph.store.importing import holds_arrays, import_files
from halograph.tasks.predict import fit
from halograph.tasks.snapshot import Snapshot
from halograph.tasks.train import leads


@dataclass(frozen=True)
class Request:
    run: Path
    summary: dict[str, Any]
    out: Path
    store: Path | None  # None for an embedding run, and where only rank 0 knows it.
    embeddings: bool
    links: Path | None
    options: ImportOptions  # Of the links.


def predict(
    run: Path,
    graph: Path | None,
    out: Path,
    options: ImportOptions,
    *,
    embeddings: bool = False,
    links: Path | None = None,
    overwrite: bool = False,
    **launching: Any,
) -> int | None:
    """Write `out`, and return its rows; None unless this process leads."""
    summary = Snapshot(run).summary
    if leads():
        _check(summary, graph, out, embeddings, links, overwrite)
    link_options = ImportOptions() if graph is not None and not is_store(graph) else options
    with _store_of(run, summary, graph, options, out) as store:
        request = Request(run, summary, out, store, embeddings, links, link_options)
        return launch(_work, request, seed=summary["settings"]["seed"], **launching)


def _work(request: Request) -> int:
    with collector.paused():
        from halograph.tasks.predict.run import run_prediction

    return run_prediction(request)


def _check(
    summary: dict[str, Any],
    graph: Path | None,
    out: Path,
    embeddings: bool,
    links: Path | None,
    overwrite: bool,
) -> None:
    if out.suffix.lower() not in (".parquet", ".csv"):
        raise HalographError(f"--out must end in .parquet or .csv, not {out.name!r}.")
    if out.exists() and not (overwrite and out.is_file()):
        raise HalographError(f"{out} exists. Replace it with --overwrite, or choose another --out.")
    if not out.parent.is_dir():
        raise HalographError(f"The folder {out.parent} does not exist. Choose another --out.")
    if links and (embeddings or summary["task"] == "node"):
        raise HalographError(
            "--links needs a run of `embed` or `--task link`, and no --embeddings."
        )
    if graph and summary["task"] == "embed":
        raise HalographError(
            "A run of `embed` has vectors for its own nodes only, so it takes no graph. For a "
            "newer one, run `halograph embed` with --warm-start."
        )


@contextmanager
def _store_of(
    run: Path, summary: dict[str, Any], graph: Path | None, options: ImportOptions, out: Path
) -> Iterator[Path | None]:
    if summary["task"] == "embed":
        yield None
        return
    own = summary["store"] and run / summary["store"]
    # A run of an earlier release has this only in its store.
    reading = summary.get("reading") or (Store(own).origin if own and is_store(own) else {})
    if graph is None and not (own and is_store(own)):
        raise HalographError(f"The run's store {own or ''} is not here. Give a store, or files.")
    if graph is None or is_store(graph):
        store = Store(graph or own)
        if graph is None and store.fingerprint != summary["graph"]["fingerprint"]:
            raise HalographError(f"{own} has changed since the run. To use it anyway, name it.")
        fit.check_fits(store, summary, reading)
        yield store.path
    elif not leads():
        yield None
    else:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.partial-") as folder:
            encodings = None if options.features is not None else reading.get("encodings")
            replayed = _replayed(graph, options, summary, reading)
            path = Path(folder, "store")
            store = import_files(graph, path, replayed, overwrite=False, encodings=encodings)._store
            fit.check_fits(store, summary, reading)
            yield store.path


def _replayed(
    graph: Path, options: ImportOptions, summary: dict[str, Any], reading: dict[str, Any]
) -> ImportOptions:
    """The run's own choices, where the user makes none."""
    options = replace(options, undirected=options.undirected or reading.get("undirected", False))
    if holds_arrays(graph):
        return options
    columns = reading.get("edge_columns")
    if columns:  # A newer graph need not have a split.
        columns = {
            k: v for k, v in columns.items() if k in ("source", "target", "weight", "edge_type")
        }
    chosen = {"weight": "", **columns} if columns else {}
    if columns == {}:  # Triples, Matrix Market or METIS, of which only the first have types.
        options = replace(options, triples=summary.get("edge_types") is not None)
        chosen = {} if summary["model"].get("edge_weight") else {"weight": ""}
    if options.nodes is not None:
        chosen |= {"id": reading.get("node_columns", {}).get("id"), "split": ""}
        if "encodings" not in reading and "feature_columns" in reading:
            chosen["features"] = ",".join(reading["feature_columns"])
    return replace(options, **{k: v for k, v in chosen.items() if getattr(options, k) is None})
