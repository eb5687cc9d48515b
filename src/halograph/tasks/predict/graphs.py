"""The graph to predict on: the run's own store, or files that are read as the run's were.

`reading` is the `origin` of the run's store, which the summary keeps.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from halograph.base.errors import HalographError
from halograph.importing.importer import holds_arrays, import_files, pair_in
from halograph.importing.options import ImportOptions
from halograph.importing.refitting import needs_refit, refit
from halograph.importing.schema.model import notes_of
from halograph.importing.schema.parsing import schema_file
from halograph.importing.schema.recording import as_recorded
from halograph.runs.snapshot import Snapshot
from halograph.runs.summary import Summary
from halograph.store.format import is_store
from halograph.store.graph import Graph

_EDGE_ROLES = ("source", "target", "weight", "edge_type", "graph_id")
# How files were read by the releases that did not record these options.
_UNRECORDED = {"edge_exists": "", "graph_id": "", "bipartite": False}


def own_graph(run: Snapshot, scratch: Path | None) -> Graph | None:
    """The very graph that the run was trained on, if its store is still here.

    If the run refitted the store, that is done again in `scratch`.
    """
    wanted = run.summary.graph["fingerprint"]
    before = (run.summary.reading or {}).get("fitted_before")
    for number, path in enumerate(dict.fromkeys(map(Path.resolve, _places(run)))):
        try:
            graph = Graph(path) if is_store(path) else None
        except (HalographError, OSError):
            continue
        is_other = graph is not None and graph._store.fingerprint != wanted
        if (
            graph
            and is_other
            and scratch
            and before is not None
            and needs_refit(graph._store, before)
        ):
            graph = refit(graph._store, scratch / f"refitted-{number}", before)
        if graph and graph._store.fingerprint == wanted:
            return graph
    return None


def refuse_absent(run: Snapshot) -> NoReturn:
    """Say why there is no `own_graph`."""
    path = next(_places(run), None)
    if path is None or not is_store(path):
        raise HalographError(f"The run's store {path or ''} is not here. Give a store, or files.")
    Graph(path)  # It may be damaged.
    raise HalographError(f"{path} has changed since the run. To use it anyway, name it.")


def import_as_run(edges: Path, scratch: Path, options: ImportOptions, summary: Summary) -> Graph:
    """A store in `scratch`, read by the run's own choices where the user makes none."""
    reading, out = summary.reading or {}, scratch / "store"
    if "schema" in reading:
        graph = import_files(as_recorded(reading, edges), out, options, overwrite=False)
    elif summary.sets is not None and "edge_columns" not in reading:
        raise HalographError(
            f"The run's graph was built from arrays, so {edges} cannot be read as it was. Build a "
            "store of the newer graph in the same way, and give that."
        )
    elif schema_file(edges):
        raise HalographError(
            f"The run's graph came from no schema. In place of {edges}, give edges."
        )
    else:
        undirected = options.undirected or reading.get("undirected", False)
        options = replace(options, undirected=undirected)
        if not holds_arrays(edges):
            edges, nodes = (edges, options.nodes) if options.nodes else pair_in(edges)
            options = _for_tables(replace(options, nodes=nodes), summary, reading)
        encodings = None if options.features is not None else reading.get("encodings")
        like = None if summary.sets is None else reading
        graph = import_files(edges, out, options, overwrite=False, encodings=encodings, like=like)
    for note in notes_of(graph._store.origin):
        print(f"Note: {note}")
    return graph


def edge_options(options: ImportOptions, reading: dict[str, Any]) -> ImportOptions:
    """With the run's columns of edges, and its way to read text."""
    columns, earlier = reading.get("edge_columns", {}), reading.get("options", {})
    chosen = {role: columns.get(role) for role in _EDGE_ROLES}
    of_text = {name: earlier.get(name) for name in ("header", "decimal", "encoding")}
    return _filled(options, chosen | of_text)


def _for_tables(options: ImportOptions, summary: Summary, reading: dict[str, Any]) -> ImportOptions:
    columns, earlier = reading.get("edge_columns"), reading.get("options", {})
    # Triples, Matrix Market and METIS name no columns, and only the first have types.
    were_triples = columns == {} and summary.edge_types is not None
    options = replace(edge_options(options, reading), triples=earlier.get("triples", were_triples))
    adjacency = options.adjacency or earlier.get("adjacency", False)
    # A column may have said of each edge whether it is directed.
    directed = not options.undirected and "direction" not in (columns or {})
    options = replace(options, adjacency=adjacency, directed=directed)
    chosen: dict[str, Any] = {"edge_split": earlier.get("edge_split")}
    chosen |= {name: earlier.get(name, meaning) for name, meaning in _UNRECORDED.items()}
    if columns is not None and ("source" in columns or not summary.model.get("edge_weight")):
        chosen["weight"] = ""
    if "time" in (columns or {}) and options.time is None:
        options = replace(options, time=reading["edge_columns"]["time"], column=earlier["column"])
    if options.nodes is not None:
        chosen |= {"id": reading.get("node_columns", {}).get("id"), "split": ""}
        chosen |= {name: earlier.get(name) for name in ("unknown_nodes", "nodes_of")}
        if not {"encodings", "sets"} & reading.keys():  # The run knows numbers as they were given.
            chosen["scale"] = False
            if "feature_columns" in reading:
                chosen["features"] = ",".join(reading["feature_columns"])
    return _filled(options, chosen)


def _filled(options: ImportOptions, chosen: dict[str, Any]) -> ImportOptions:
    return replace(options, **{k: v for k, v in chosen.items() if getattr(options, k) is None})


def _places(run: Snapshot) -> Iterator[Path]:
    """Where the store was, and then where it is if a folder that holds both has been moved."""
    if not (recorded := run.summary.store):
        return
    yield run.path / recorded
    if (path := Path(recorded)).is_absolute():
        for folder in (run.path.resolve(), *run.path.resolve().parents):
            for first in range(len(path.parts) - 1, 0, -1):
                yield folder.joinpath(*path.parts[first:])
