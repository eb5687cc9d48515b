"""What a store holds, in counts."""

from itertools import pairwise
from typing import Any

import numpy as np

from halograph.store.format import SPLITS, Store

_CHUNK_EDGES = 1 << 21


def summarize(store: Store) -> dict[str, Any]:
    """The values of `halograph info --json`."""
    x, y, split = (store.nodes(name) for name in ("x", "y", "split"))
    values = store.label_values()
    labelled, width = 0, store.labels.width if store.labels else 0
    class_sizes = None
    if y is not None and store.labels and store.labels.kind == "class":
        class_sizes = np.bincount(y[y >= 0], minlength=width).tolist()
    if y is not None:
        known = ~np.isnan(y) if y.dtype.kind == "f" else y >= 0
        labelled = int(known.reshape(len(y), -1).any(axis=1).sum())
    return {
        "path": str(store.path),
        "nodes": store.num_nodes,
        "edges": store.num_edges,
        **_count_oddities(store),
        "in_degree": _degrees(np.diff(store.indptr)),
        "weighted": store.edges("edge_weight") is not None,
        "edge_types": store.num_types,
        "features": 0 if x is None else x.shape[1],
        "class_sizes": class_sizes,
        "label_kind": store.labels.kind if store.labels else None,
        "classes": width,
        "label_values": None if values is None else values.to_pylist(),
        "labelled": labelled,
        "split": _count_split(split),
        "edge_split": _count_split(store.edges("edge_split")),
        "blocks": len(store.block_ptr) - 1,
        "bytes": store.num_bytes,
        "fingerprint": store.fingerprint,
        "origin": store.origin,
    }


def is_directed(store: Store) -> bool:
    """Whether some edge lacks its reverse. It reads all edges."""
    return bool(_count_oddities(store)["directed"])


def _degrees(degree: np.ndarray) -> dict[str, Any]:
    """`counts` are of the nodes with 0, 1, 2 to 3, 4 to 7, ... edges."""
    figures = {"mean": degree.mean(), "median": np.median(degree), "max": degree.max()}
    counts = np.bincount(np.frexp(degree)[1]).tolist()
    return {name: value.item() for name, value in figures.items()} | {"counts": counts}


def _count_split(split: np.ndarray | None) -> dict[str, int] | None:
    if split is None:
        return None
    return {name: int((split == code).sum()) for code, name in enumerate(SPLITS)}


def _count_oddities(store: Store) -> dict[str, int]:
    indptr, degree = store.indptr, np.diff(store.indptr)
    touched = degree > 0
    loops = duplicates = 0
    # Edges and their reverses have the same sum of these products only if they are the same.
    left, right = np.random.default_rng(0).integers(2**64, size=(2, len(degree)), dtype=np.uint64)
    imbalance = 0
    # Whole rows at a time, so that duplicates are neighbours within a chunk.
    bounds = [*np.searchsorted(indptr, range(0, store.num_edges, _CHUNK_EDGES)), store.num_nodes]
    for start, stop in pairwise(bounds):
        source = store.source[indptr[start] : indptr[stop]]
        target = np.repeat(np.arange(start, stop), degree[start:stop])
        touched[source] = True
        loops += int(np.sum(source == target))
        duplicates += int(np.sum((source[1:] == source[:-1]) & (target[1:] == target[:-1])))
        imbalance += int(left[source] @ right[target]) - int(right[source] @ left[target])
        store.drop_pages()
    return {
        "directed": imbalance % 2**64 != 0,
        "self_loops": loops,
        "duplicate_edges": duplicates,
        "isolated_nodes": int(np.count_nonzero(~touched)),
    }
