"""Writing a checked graph as a store: cut it into blocks, reorder it, save it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from halograph import __version__
from halograph.base import checksums, progress
from halograph.base.indices import index_dtype, order_of
from halograph.importing.contents import Contents
from halograph.importing.scratch import Scratch, numbered_pieces, pieces, row_bytes
from halograph.importing.writing.cutting import cut
from halograph.importing.writing.sorting import Columns, group, indptr_of, runs
from halograph.store import format as fmt

_Kind = Literal["nodes", "edges"]


def write_store(folder: Path, contents: Contents, scratch: Scratch) -> None:
    """Fill the empty `folder`."""
    n_id, block_ptr, how = cut(contents, scratch)
    position = np.empty(contents.num_nodes, index_dtype(contents.num_nodes))
    position[n_id] = np.arange(contents.num_nodes)
    order = {"n_id": n_id, "position": position.astype(np.int64), "block_ptr": block_ptr}
    nodes = {name: _save_array(folder, "nodes", name, array) for name, array in order.items()}
    for name, array in contents.nodes.items():
        nodes |= _save_arrays(folder, "nodes", {name: array}, _in_order(array, position, scratch))
    node_values = dict(contents.values)
    types = node_values.pop("type_values", None)
    node_set = {
        "name": "node",
        "count": contents.num_nodes,
        "labels": asdict(contents.labels) if contents.labels else None,
        "arrays": nodes,
        "values": {k: _save_values(folder, "nodes", k, v) for k, v in node_values.items()},
    }
    edge_set = {
        "name": "edge",
        "source": "node",
        "target": "node",
        "count": len(contents.source),
        "arrays": _save_edges(folder, contents, position, scratch),
    }
    if types is not None:
        edge_set["values"] = {"type_values": _save_values(folder, "edges", "type_values", types)}
    manifest = {
        "format": fmt.FORMAT,
        "version": fmt.VERSION,
        "requires": [],
        "origin": {"halograph": __version__, "partitioner": how, **contents.origin},
        "node_sets": [node_set],
        "edge_sets": [edge_set],
    }
    _save_manifest(folder, manifest)


def write_with_features(
    folder: Path,
    store: fmt.Store,
    x: Iterable[np.ndarray],
    width: int,
    origin: Callable[[], dict[str, Any]],
) -> None:
    """Fill the empty `folder` with `x` in store order, and links to the rest of `store`.

    `origin` is asked for once `x` has been read.
    """
    manifest = json.loads((store.path / fmt.MANIFEST).read_text())
    like = {"x": np.broadcast_to(np.float32(0), (store.num_nodes, width))}
    manifest["node_sets"][0]["arrays"] |= _save_arrays(folder, "nodes", like, zip(x))
    _save_manifest(folder, manifest | {"origin": origin()})
    for path in store.path.iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)


def _save_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    manifest["fingerprint"] = fmt.fingerprint(manifest)
    manifest[checksums.KEY] = fmt.header_checksum(manifest)
    (folder / fmt.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _in_order(array: np.ndarray, position: np.ndarray, scratch: Scratch) -> Iterator[Columns]:
    parts, indptr = pieces(position, array), np.arange(len(array) + 1)
    size = 3 * row_bytes(array) + 32
    for _, (keys, rows) in runs(scratch, parts, indptr, size, "Ordering nodes"):
        yield (rows[group(keys, len(keys))[1]],)


def _save_edges(
    folder: Path, contents: Contents, position: np.ndarray, scratch: Scratch
) -> dict[str, Any]:
    """By target, then by source, then as given."""
    count, nodes, given = len(contents.source), contents.num_nodes, contents.edges
    indptr = indptr_of((position[target] for (target,) in pieces(contents.target)), nodes)

    def placed() -> Iterator[Columns]:
        arrays = (contents.source, contents.target, *given.values())
        for e_id, source, target, *others in numbered_pieces(*arrays):
            yield position[target], position[source], e_id, *others

    def ordered() -> Iterator[Columns]:
        size = 64 + 3 * sum(map(row_bytes, given.values()))
        for _, (keys, *columns) in runs(scratch, placed(), indptr, size, "Sorting edges"):
            order = order_of(keys, columns[0])
            yield tuple(column[order] for column in columns)

    blank = np.zeros((), position.dtype), np.zeros((), index_dtype(count))
    like = {"source": np.broadcast_to(blank[0], count), "e_id": np.broadcast_to(blank[1], count)}
    arrays = _save_arrays(folder, "edges", like | given, ordered())
    return {"indptr": _save_array(folder, "edges", "indptr", indptr), **arrays}


def _save_array(folder: Path, kind: _Kind, name: str, array: np.ndarray) -> dict[str, Any]:
    return _save_arrays(folder, kind, {name: array}, pieces(array))[name]


def _save_arrays(
    folder: Path, kind: _Kind, like: dict[str, np.ndarray], parts: Iterable[Columns]
) -> dict[str, Any]:
    """Of the types and shapes of `like`. No map is used: a full disk would be a bus error."""
    paths = [folder / fmt.file_name(kind, name, "npy") for name in like]
    dtypes = [array.dtype.newbyteorder("<") for array in like.values()]
    for path, dtype, array in zip(paths, dtypes, like.values(), strict=True):
        header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
    for columns in parts:
        for path, dtype, column in zip(paths, dtypes, columns, strict=True):
            with path.open("ab") as file:
                file.write(np.ascontiguousarray(column, dtype).data)
        del columns, column  # Before the next are made.
    progress.report("Writing checksums")
    return {
        name: _describe(path) | {"dtype": dtype.str, "shape": list(array.shape)}
        for (name, array), path, dtype in zip(like.items(), paths, dtypes, strict=True)
    }


def _save_values(folder: Path, kind: _Kind, name: str, values: pa.Array) -> dict[str, Any]:
    path = folder / fmt.file_name(kind, name, "arrow")
    # Taking every row drops spare bitmaps and offsets, so equal values give equal bytes.
    batch = pa.record_batch({name: values.take(np.arange(len(values)))})
    with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    return _describe(path)


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"file": path.name, "bytes": path.stat().st_size, "sha256": checksum}
