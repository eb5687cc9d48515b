"""Writing a checked graph as a store: cut it into blocks, reorder it, save it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from halograph import __version__
from halograph.partition.blocks import cut_blocks, partitioner
from halograph.store import format as fmt
from halograph.store.folder import staged_folder

INT32_LIMIT = 2**31 - 1
_CHUNK_BYTES = 16 << 20

# An array, and the order in which to save its rows (None: as they are).
_Rows = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True)
class Contents:
    """A checked graph in the user's order."""

    num_nodes: int
    source: np.ndarray  # [E] node indices
    target: np.ndarray  # [E]
    nodes: dict[str, np.ndarray]  # [N, ...] each
    edges: dict[str, np.ndarray]  # [E, ...] each
    values: dict[str, pa.Array]  # "ids", "label_values" and "type_values"
    labels: fmt.Labels | None
    origin: dict[str, Any] = field(default_factory=dict)  # For people; not in the fingerprint.


def write_store(path: Path, contents: Contents, *, overwrite: bool) -> None:
    """Write `contents` to `path`, which has passed `check_destination`."""
    nodes, edges = _arrange(contents)
    num_bytes = sum(array.nbytes for array, _ in [*nodes.values(), *edges.values()])
    num_bytes += sum(values.nbytes for values in contents.values.values())
    node_values = dict(contents.values)
    types = node_values.pop("type_values", None)
    with staged_folder(path, overwrite=overwrite, num_bytes=num_bytes) as folder:
        node_set = {
            "name": "node",
            "count": contents.num_nodes,
            "labels": asdict(contents.labels) if contents.labels else None,
            "arrays": {k: _save_array(folder, "nodes", k, *rows) for k, rows in nodes.items()},
            "values": {k: _save_values(folder, "nodes", k, v) for k, v in node_values.items()},
        }
        edge_set = {
            "name": "edge",
            "source": "node",
            "target": "node",
            "count": len(contents.source),
            "arrays": {k: _save_array(folder, "edges", k, *rows) for k, rows in edges.items()},
        }
        if types is not None:
            name = "type_values"
            edge_set["values"] = {name: _save_values(folder, "edges", name, types)}
        manifest = {
            "format": fmt.FORMAT,
            "version": fmt.VERSION,
            "requires": [],
            "origin": {"halograph": __version__, "partitioner": partitioner(), **contents.origin},
            "node_sets": [node_set],
            "edge_sets": [edge_set],
        }
        manifest["fingerprint"] = fmt.fingerprint(manifest)
        (folder / fmt.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def index_dtype(count: int) -> type[np.signedinteger]:
    """The narrowest type that indexes `count` things."""
    return np.int32 if count <= INT32_LIMIT else np.int64


def _arrange(contents: Contents) -> tuple[dict[str, _Rows], dict[str, _Rows]]:
    """The node arrays in block order, and the edge arrays by target and then source."""
    num_nodes = contents.num_nodes
    index = index_dtype(num_nodes)
    source = contents.source.astype(index, copy=False)
    target = contents.target.astype(index, copy=False)

    indptr, by_target = _group(target, num_nodes)
    neighbours = source[by_target]
    del by_target
    n_id, block_ptr = cut_blocks(indptr, neighbours)
    del neighbours
    position = np.empty(num_nodes, index)
    position[n_id] = np.arange(num_nodes)

    # A radix sort with node-sized digits: by source, then stably by target.
    indptr, by_source = _group(position[source], num_nodes)
    shape = (num_nodes, num_nodes)
    edges = sp.csr_array((by_source, position[target[by_source]], indptr), shape=shape).tocsc()
    e_id = edges.data.astype(index_dtype(len(source)), copy=False)

    node_rows: dict[str, _Rows] = {
        "n_id": (n_id, None),
        "position": (position.astype(np.int64), None),
        "block_ptr": (block_ptr, None),
    }
    edge_rows: dict[str, _Rows] = {
        "indptr": (edges.indptr.astype(np.int64), None),
        "source": (edges.indices.astype(index, copy=False), None),
        "e_id": (e_id, None),
    }
    node_rows |= {name: (array, n_id) for name, array in contents.nodes.items()}
    edge_rows |= {name: (array, e_id) for name, array in contents.edges.items()}
    return node_rows, edge_rows


def _group(keys: np.ndarray, num_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's run starts [num_keys + 1], and the stable order that sorts `keys` [E].

    Transposing a matrix with one entry a row is a counting sort: linear, unlike `argsort`.
    """
    rows = np.arange(len(keys) + 1, dtype=index_dtype(len(keys)))
    matrix = sp.csr_array((np.ones(len(keys), bool), keys, rows), shape=(len(keys), num_keys))
    grouped = matrix.tocsc()
    return grouped.indptr, grouped.indices


def _save_array(
    folder: Path,
    kind: Literal["nodes", "edges"],
    name: str,
    array: np.ndarray,
    order: np.ndarray | None,
) -> dict[str, Any]:
    """Reorder in chunks, to hold no second copy, and through `write`: a map of a full disk
    ends in a bus error."""
    path = folder / fmt.file_name(kind, name, "npy")
    dtype = array.dtype.newbyteorder("<")
    header = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
    step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(array), step):
            rows = slice(start, start + step)
            chunk = array[rows] if order is None else array[order[rows]]
            file.write(np.ascontiguousarray(chunk, dtype).data)
    return _describe(path) | {"dtype": dtype.str, "shape": list(array.shape)}


def _save_values(
    folder: Path, kind: Literal["nodes", "edges"], name: str, values: pa.Array
) -> dict[str, Any]:
    path = folder / fmt.file_name(kind, name, "arrow")
    # Taking every row drops spare bitmaps and offsets, so equal values give equal bytes.
    batch = pa.record_batch({name: values.take(np.arange(len(values)))})
    with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    return _describe(path)


def _describe(path: Path) -> dict[str, Any]:
    return {"file": path.name, "bytes": path.stat().st_size, "sha256": fmt.file_checksum(path)}
