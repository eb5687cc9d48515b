"""Building a store from the user's files."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.errors import HalographError
from halograph.readers.columns import Where
from halograph.readers.edges import Edges, read_edges
from halograph.readers.ids import join_ids
from halograph.readers.nodes import Nodes, read_nodes
from halograph.readers.numpy_folder import is_numpy_folder, read_numpy_folder
from halograph.readers.options import ImportOptions
from halograph.readers.triples import read_triples
from halograph.store.build import check_contents
from halograph.store.folder import check_destination
from halograph.store.format import Labels, is_store
from halograph.store.graph import Graph
from halograph.store.undirected import make_undirected
from halograph.store.write import Contents, write_store

__all__ = ["ImportOptions", "import_files", "is_store"]

_NODE_OPTIONS = ("label", "label_kind", "unlabelled", "features", "split", "id", "unknown_nodes")


def import_files(edges: Path, out: Path, options: ImportOptions, *, overwrite: bool) -> Graph:
    """Write the store `out` from an edge file, a folder of parts or a folder of NumPy arrays."""
    if is_store(edges):
        raise HalographError(f"{edges} is a store already. Import the files that it was made from.")
    out = check_destination(out, overwrite)
    read = _read_arrays if is_numpy_folder(edges) else _read_tables
    contents, where = read(edges, options)
    if options.undirected:
        contents = make_undirected(contents, where)
    del where
    pa.default_memory_pool().release_unused()  # The partitioner cannot reuse what Arrow keeps.
    origin = {"edges": edges.resolve().name, "undirected": options.undirected, **contents.origin}
    write_store(out, replace(contents, origin=origin), overwrite=overwrite)
    return Graph(out)


def _read_arrays(folder: Path, options: ImportOptions) -> tuple[Contents, Where]:
    if flags := options.given(*(f.name for f in fields(options) if f.name != "undirected")):
        raise HalographError(f"{folder} holds NumPy arrays, not tables. Leave out {flags[0]}.")
    arrays, notes = read_numpy_folder(folder)
    try:
        contents = check_contents(arrays.pop("edge_index"), arrays)
    except HalographError as error:
        raise HalographError(f"{folder}: {error}") from None
    return replace(contents, origin={"notes": notes}), lambda row: f"{folder}, edge {row}"


def _read_tables(path: Path, options: ImportOptions) -> tuple[Contents, Where]:
    if options.nodes is None and (flags := options.given(*_NODE_OPTIONS)):
        raise HalographError(f"{flags[0]} needs a node table. Give one with --nodes.")
    if not options.label and (flags := options.given("label_kind", "unlabelled")):
        raise HalographError(f"{flags[0]} needs a label column. Choose one with --label.")
    nodes = read_nodes(options.nodes, options) if options.nodes else None
    if options.triples:
        edges = read_triples(path, options)
    else:
        edges = read_edges(path, options, nodes.ids if nodes else None)
    if nodes is None and len(edges.source) == 0:
        raise HalographError(f"{path} has no edges.")

    ids, ends, notes = _number_nodes(edges, nodes, options)
    edge_arrays = {} if edges.weight is None else {"edge_weight": edges.weight}
    if edges.split is not None:
        edge_arrays["edge_split"] = edges.split
    values = {"ids": ids}
    if edges.types is not None:
        values["type_values"] = pc.unique(edges.types).sort()
        codes = pc.index_in(edges.types, values["type_values"]).to_numpy()
        edge_arrays["edge_type"] = codes.astype(np.int64)
    where = place = edges.where
    if (ends < 0).any():
        kept = np.flatnonzero((ends >= 0).all(axis=0))
        notes.append(f"Edges dropped for naming unknown nodes: {ends.shape[1] - len(kept):,}.")
        ends, edge_arrays = ends[:, kept], {k: v[kept] for k, v in edge_arrays.items()}
        where = lambda row: place(kept[row])  # noqa: E731

    origin: dict[str, Any] = {"edge_columns": edges.columns, "notes": edges.notes + notes}
    contents = Contents(len(ids), ends[0], ends[1], {}, edge_arrays, values, None, origin)
    return (_with_nodes(contents, nodes) if nodes else contents), where


def _number_nodes(
    edges: Edges, nodes: Nodes | None, options: ImportOptions
) -> tuple[pa.Array, np.ndarray, list[str]]:
    """The ids [N], the edges as indices into them [2, E] (-1: to be dropped), and notes."""
    num_listed = len(nodes.ids) if nodes else 0
    joined = join_ids([*([nodes.ids] if nodes else []), edges.source, edges.target])
    ids, ends = joined[:num_listed].combine_chunks(), joined[num_listed:]
    if nodes is None:
        ids = pc.unique(ends).sort()
    index = pc.index_in(ends, ids)

    notes = []
    if nodes and index.null_count and options.unknown_nodes != "add":
        ids = nodes.ids  # One stray word among the edges must not turn these into strings.
        if options.unknown_nodes == "error":
            unknown = index.is_null().to_numpy().reshape(2, -1)
            row = int(unknown.any(axis=0).argmax())
            stray = (edges.source if unknown[0, row] else edges.target)[row].as_py()
            raise HalographError(
                f"{edges.where(row)}: the node {stray!r} is not in column {nodes.columns['id']!r} "
                f"of {options.nodes} (edges with unknown nodes: {unknown.any(axis=0).sum():,}). "
                "Check the ids and --id, or choose --unknown-nodes drop or add."
            )
    elif index.null_count:
        added = pc.unique(ends.filter(index.is_null())).sort()
        notes.append(f"Nodes added from the edges, with zeros for features: {len(added):,}.")
        ids = pa.concat_arrays([ids, added])
        index = pc.index_in(ends, ids)
    return ids, index.fill_null(-1).to_numpy().reshape(2, -1), notes


def _with_nodes(contents: Contents, nodes: Nodes) -> Contents:
    def padded(array: np.ndarray, value: float) -> np.ndarray:
        shape = (contents.num_nodes - len(array), *array.shape[1:])
        return np.concatenate([array, np.full(shape, value, array.dtype)]) if shape[0] else array

    arrays, values, labels = {}, dict(contents.values), None
    if nodes.x is not None:
        arrays["x"] = padded(nodes.x, 0)
    if nodes.split is not None:
        arrays["split"] = padded(nodes.split, -1)
    if found := nodes.labels:
        arrays["y"] = padded(found.y, np.nan if found.kind == "regression" else -1)
        labels = Labels(found.kind, found.width)
        if found.values is not None:
            values["label_values"] = found.values
    origin = contents.origin | {
        "node_columns": nodes.columns,
        "feature_columns": nodes.features,
        "notes": contents.origin["notes"] + nodes.notes,
    }
    return replace(contents, nodes=arrays, values=values, labels=labels, origin=origin)
