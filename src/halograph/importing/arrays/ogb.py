"""A data set of the Open Graph Benchmark, as it is unpacked: `raw/`, and `split/` beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from halograph.base.errors import HalographError
from halograph.importing.arrays.numpy_files import Arrays, unpack_archive
from halograph.importing.columns.splits import PARTS, split_from_masks
from halograph.importing.readers.formats import read_file
from halograph.importing.readers.protocol import File
from halograph.importing.scratch import Scratch
from halograph.importing.tables.dtypes import to_indices, to_numbers
from halograph.importing.tables.ids import MAX_NODES, check_declared
from halograph.importing.tables.names import list_names
from halograph.store.format import SPLITS

_FLOATS = {"x": "node-feat", "y": "node-label", "edge_attr": "edge-feat"}
_PACKED = {
    "edge_index": "edge_index",
    "x": "node_feat",
    "y": "node_label",
    "edge_attr": "edge_feat",
}
_OTHER_KINDS = ("triplet-type-list", "edge_index_dict", "num-node-dict")


def raw_folder(path: Path) -> Path | None:
    """If `path` is such a data set, or its `raw/`."""
    for raw in (path / "raw", path):
        names = _files(raw) if raw.is_dir() else {}
        is_packed = raw.name == "raw" and (raw / "data.npz").is_file()
        if is_packed or names.keys() & {"num-node-list", *_OTHER_KINDS}:
            return raw
    return None


def read_ogb(raw: Path, split: str | None, scratch: Scratch) -> Arrays:
    files, notes = _files(raw), []
    if files.keys() & set(_OTHER_KINDS):
        raise HalographError(f"{raw} has several kinds of node, but a store has one.")
    arrays = _read_packed(files, scratch) if "data" in files else _read_text(raw, files, scratch)
    if (y := arrays.get("y")) is not None and y.ndim == 2 and y.shape[1] == 1:
        known = np.nan_to_num(y[:, 0], nan=-1)
        are_classes = ((known == known.round()) & (known >= -1) & (known < 2**24)).all()
        arrays["y"] = known.astype(np.int64) if are_classes else y
    folders = sorted(path for path in raw.resolve().parent.glob("split/*") if path.is_dir())
    chosen = [folder for folder in folders if split in (None, folder.name)]
    if len(chosen) > 1 or (split and not chosen):
        names = list_names([folder.name for folder in folders])
        raise HalographError(f"The splits beside {raw} are [{names}]. Choose one with --split.")
    for folder in chosen:
        parts = {name: path for name, path in _files(folder).items() if ".csv" in path.suffixes}
        if parts.keys() >= set(SPLITS):
            arrays["split"] = _read_split(folder, parts, arrays["num_nodes"])
        else:
            notes.append(f"The split {folder.name!r} was left out: pickles are never read.")
    notes.append("OGB lists an undirected graph's edges one way. For such a one, add --undirected.")
    return arrays, notes + [f"Files left out: {list_names([*files])}."] * bool(files)


def _files(folder: Path) -> dict[str, Path]:
    return {path.name.partition(".")[0]: path for path in sorted(folder.glob("[!.]*"))}


def _read_text(raw: Path, files: dict[str, Path], scratch: Scratch) -> dict[str, Any]:
    if missing := {"edge", "num-node-list", "num-edge-list"} - set(files):
        raise HalographError(f"{raw} lacks {min(missing)}.csv.gz. Unpack the data set again.")
    nodes, edges = (
        _only(raw, [*_indices(files.pop(f"num-{name}-list"), 1, 2**62)])
        for name in ("node", "edge")
    )
    check_declared(raw, nodes, edges)
    path = files.pop("edge")
    ends = scratch.keep(_indices(path, 2, nodes), np.empty((0, 2), np.int64))
    if len(ends) != edges:
        raise HalographError(f"{path} has {len(ends):,} edges, but {edges:,} are declared.")
    floats = {
        name: scratch.keep(_numbers(files.pop(stem), allow_missing=name == "y"))
        for name, stem in _FLOATS.items()
        if stem in files
    }
    return {"edge_index": ends.T, "num_nodes": nodes, **floats}


def _read_packed(files: dict[str, Path], scratch: Scratch) -> dict[str, Any]:
    path = files.pop("data")
    found = unpack_archive(path, scratch)
    found |= unpack_archive(files.pop("node-label"), scratch) if "node-label" in files else {}
    if missing := {"edge_index", "num_nodes_list"} - set(found):
        raise HalographError(f"{path} lacks {min(missing)}. Unpack the data set again.")
    nodes = _only(path, [found["num_nodes_list"]])
    check_declared(path, min(nodes, MAX_NODES + 1), found["edge_index"].size // 2)
    arrays = {name: found[key] for name, key in _PACKED.items() if key in found}
    return arrays | {"num_nodes": nodes}


def _only(path: Path, counts: list[np.ndarray]) -> int:
    if (graphs := sum(part.size for part in counts)) != 1:
        raise HalographError(f"{path} holds {graphs:,} graphs, but a store holds one.")
    return int(counts[0].item())


def _indices(path: Path, width: int, count: int) -> Iterator[np.ndarray]:
    for table in read_file(File(path)):
        if len(table.names) != width:
            raise HalographError(f"{path} has {len(table.names)} columns, but OGB's has {width}.")
        yield np.stack(
            [to_indices(table.data[n], table.where(n), 0, count) for n in table.names], 1
        )


def _numbers(path: Path, *, allow_missing: bool) -> Iterator[np.ndarray]:
    for table in read_file(File(path)):
        columns = ((table.data[name], table.where(name)) for name in table.names)
        yield np.stack([to_numbers(*column, allow_missing=allow_missing) for column in columns], 1)


def _read_split(folder: Path, parts: dict[str, Path], nodes: int) -> np.ndarray:
    masks = {name: np.zeros(nodes, bool) for name in SPLITS}
    for name, mask in masks.items():
        for indices in _indices(parts[name], 1, nodes):
            mask[indices] = True
    return split_from_masks(masks, PARTS, lambda node: f"{folder}: node {node}")
