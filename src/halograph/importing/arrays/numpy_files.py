"""NumPy's files: a folder of arrays, one array of edges, or an archive in a known layout.

Each reader gives the arguments of `halograph.build`, memory-mapped, and notes.
"""

import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from halograph.base.errors import HalographError
from halograph.importing.columns.splits import masks_among, split_from_masks
from halograph.importing.readers.unpacking import check_expansion, unpacking
from halograph.importing.scratch import Scratch
from halograph.importing.tables.ids import check_declared
from halograph.importing.tables.names import list_names

Arrays = tuple[dict[str, Any], list[str]]

_NAMES = {"ids", "x", "y", "split"} | {
    f"edge_{name}" for name in ("index", "weight", "attr", "type", "split")
}
_OTHER_NAMES = {
    "edge_index": ("edges",),
    "x": ("node_features", "node_feat", "features", "attr_matrix"),
    "y": ("node_labels", "node_label", "labels"),
    "edge_attr": ("edge_feat",),
    "ids": ("node_names",),
}
_SPARSE = {"csr": sp.csr_array, "csc": sp.csc_array, "bsr": sp.bsr_array}
_ENTRY_BYTES = 32  # To turn a sparse matrix into edges.


def is_folder(path: Path) -> bool:
    return (path / "edge_index.npy").is_file()


def read_folder(path: Path, split: str | None) -> Arrays:
    files = sorted(path.glob("*.npy"))
    arrays = {file.stem: _map(file, file) for file in files if file.stem in _NAMES}
    parts = {} if "split" in arrays else masks_among(file.stem for file in files)
    masks = {file.stem: _map(file, file) for file in files if file.stem in parts}
    notes: list[str] = []
    if (codes := _take_masks(path, masks, split, notes)) is not None:
        arrays["split"] = codes
    others = ", ".join(file.name for file in files if file.stem not in {*_NAMES, *parts})
    return arrays, notes + [f"Files left out: {others}."] * bool(others)


def read_file(path: Path, split: str | None, scratch: Scratch) -> Arrays:
    """`split` is the number of one among several, from 0."""
    is_archive = path.suffix.lower() == ".npz"
    found = unpack_archive(path, scratch) if is_archive else {"edges": _map(path, path)}
    arrays: dict[str, Any] = {}
    notes: list[str] = []
    for name in sorted(_NAMES):
        if given := [own for own in (name, *_OTHER_NAMES.get(name, ())) if own in found]:
            arrays[name] = found.pop(given[0])
            if given[0] == "edges":
                arrays[name] = _as_edge_index(path, arrays[name])
    if "edge_index" not in arrays:
        if (matrix := _take_sparse(path, found, "adj_", scratch)) is None:
            matrix = _take_sparse(path, found, "", scratch)
        if matrix is None:
            raise HalographError(
                f"{path} has the arrays {list_names([*arrays, *found])}, but no edge_index, edges "
                "or sparse matrix. Save the edges under one of those names."
            )
        arrays |= edges_of_matrix(str(path), matrix)
    if "x" not in arrays and (x := _take_sparse(path, found, "attr_", scratch)) is not None:
        scratch.check_disk(f"The features of {path}", 4 * x.shape[0] * x.shape[1])
        x, step = x.tocsr(), max(1, 2**22 // max(1, x.shape[1]))
        starts = range(0, max(1, x.shape[0]), step)
        arrays["x"] = scratch.keep(x[start : start + step].toarray() for start in starts)
    if (masks := _take_masks(path, found, split, notes)) is not None:
        arrays["split"] = masks
    names, y = found.get("class_names"), arrays.get("y")
    if names is not None and y is not None and _are_classes(y, names):
        arrays["y"] = found.pop("class_names").astype(object)[y]
    return arrays, notes + [f"Arrays left out: {list_names([*found])}."] * bool(found)


def edges_of_matrix(name: str, matrix: sp.sparray) -> dict[str, Any]:
    """Entry (i, j) is an edge from i to j. The values are weights, unless all are one.

    A zero is no edge, whether it is stored or not.
    """
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise HalographError(f"{name} has shape {list(matrix.shape)}, but a graph's is square.")
    check_declared(name, matrix.shape[0], matrix.nnz)
    coo = matrix.tocoo()
    kept = coo.data != 0
    ends, weights = np.stack([coo.row[kept], coo.col[kept]]), coo.data[kept]
    arrays = {"edge_index": ends, "num_nodes": matrix.shape[0]}
    return arrays | ({} if (weights == 1).all() else {"edge_weight": weights})


def unpack_archive(path: Path, scratch: Scratch) -> dict[str, Any]:
    """An array of Python objects is a pickle, so it is left unread, as None under another name."""
    arrays: dict[str, Any] = {}
    with unpacking(path), zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(m.file_size for m in archive.infolist()), path.stat().st_size)
        for member in archive.infolist():
            name, copy = member.filename.removesuffix(".npy"), scratch.new_file()
            with archive.open(member) as source, copy.open("wb") as target:
                target.write(header := source.read(128))
                is_pickle = b"'descr': '|O'" in header
                shutil.copyfileobj(source, target)
            if is_pickle and name not in ("edges", "edge_index", "x", "y", "labels", "features"):
                arrays[f"{name} (a pickle)"] = None
            else:
                arrays[name] = _map(copy, f"{path}: {name}")
    return arrays


def _are_classes(y: np.ndarray, names: np.ndarray) -> bool:
    is_fitting = y.dtype.kind in "iu" and names.dtype.kind == "U" and y.ndim == names.ndim == 1
    return is_fitting and len(y) > 0 and 0 <= y.min() <= y.max() < len(names)


def _as_edge_index(path: Path, array: np.ndarray) -> np.ndarray:
    if array.shape == (2, 2):
        raise HalographError(
            f"{path}: the two edges could be rows or columns. Save them as edge_index, [2, edges]."
        )
    return array.T if array.shape[1:] == (2,) else array


def _take_sparse(
    path: Path, found: dict[str, np.ndarray], prefix: str, scratch: Scratch
) -> sp.sparray | None:
    """As `scipy.sparse.save_npz` writes it, or as CSR under a prefix."""
    if f"{prefix}data" not in found or f"{prefix}shape" not in found:
        return None
    keys = ("data", "shape", "format", "indices", "indptr", "row", "col", "coords", "_is_array")
    own = {key: found.pop(prefix + key) for key in keys if prefix + key in found}
    scratch.require(_ENTRY_BYTES * own["data"].size, f"The sparse matrix of {path}")
    try:
        kind = own["format"].astype(str).item() if "format" in own else "csr"
        shape = tuple(map(int, own["shape"]))
        check_declared(path, max(shape), own["data"].size)
        if kind == "coo":
            coords = own["coords"] if "coords" in own else (own["row"], own["col"])
            return sp.coo_array((own["data"], tuple(coords)), shape)
        arrays = (np.array(own[key]) for key in ("data", "indices", "indptr"))
        matrix = _SPARSE[kind](tuple(arrays), shape)
        matrix.check_format(full_check=True)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, HalographError):
            raise
        raise HalographError(f"{path} has no whole CSR, CSC or COO matrix: {error!r}") from None
    return matrix


def _take_masks(
    path: Path, found: dict[str, np.ndarray], split: str | None, notes: list[str]
) -> np.ndarray | None:
    parts = masks_among(found)
    masks = {name: np.atleast_2d(found.pop(name)) for name in parts}
    shapes = {mask.shape for mask in masks.values()}
    if len(shapes) > 1 or any(m.ndim > 2 or m.dtype.kind not in "biu" for m in masks.values()):
        raise HalographError(f"{path}: the masks must be booleans of one shape, [splits, nodes].")
    count = shapes.pop()[0] if masks else 0
    if split and split not in map(str, range(count)):
        raise HalographError(f"{path} has {count} split(s), counted from 0. Change --split.")
    if not count or split == "":
        return None
    if count > 1:
        notes.append(f"Split {split or 0} of {count} was taken. Choose another with --split.")
    chosen = {name: mask[int(split or 0)] != 0 for name, mask in masks.items()}
    return split_from_masks(chosen, parts, lambda node: f"{path}: node {node}")


def _map(path: Path, name: object) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser raises many kinds.
        raise HalographError(
            f"{name} is not a whole, plain NumPy array, and pickles are never read ({error}). "
            "Save numbers or fixed-width strings with numpy.save."
        ) from None
