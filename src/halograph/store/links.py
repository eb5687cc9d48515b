"""Which edges train, validate and test a link model.

The edges between two nodes, whatever their direction and number, are held out together. Nodes
and edges are positions in the store, unless they are called ids.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numba import njit

from halograph.kernels.hashing import below, fraction, key_of, mix
from halograph.kernels.jit import kernel
from halograph.store.format import SPLITS, Store

_SHARES = (0.85, 0.05)  # Of the joined pairs, for training and validation, if no split is given.
_TWIN = len(SPLITS)  # The code of an edge beside a held-out one. It is in no split.
_RUN = 256  # Edges between two running counts.
_TRIES = 16  # To find two nodes that no edge joins.


def link_codes(store: Store, seed: int) -> np.ndarray:
    """[edges]: an index into SPLITS, or -1. An edge with a positive code carries no message."""
    if (given := store.edges("edge_split")) is None:
        return _drawn_codes(store, seed)
    store.check_positions("source", store.source)
    codes = given.copy()
    _mark_twins(store.indptr, store.source, codes)
    return codes


def triple_codes(store: Store, seed: int) -> np.ndarray:
    """[edges]: an index into SPLITS, or -1. A given split stands as it is."""
    given = store.edges("edge_split")
    return _drawn_codes(store, seed).clip(0) if given is None else given.copy()


def _drawn_codes(store: Store, seed: int) -> np.ndarray:
    store.check_positions("source", store.source)
    key = key_of(seed, "edge split")
    ids = store.ids()  # Not their order, so that a pair keeps its split when the graph changes.
    if pa.types.is_integer(ids.type):
        numbers = ids.to_numpy().astype(np.int64)
    else:
        _, offsets, text = ids.cast(pa.large_string()).buffers()
        bounds = np.frombuffer(offsets, np.int64, len(ids) + 1, 8 * ids.offset)
        numbers = _hash_strings(bounds, np.frombuffer(text, np.uint8))
    return _draw_codes(store.indptr, store.source, numbers[store.n_id], key, np.cumsum(_SHARES))


@kernel
def _hash_strings(bounds: np.ndarray, text: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(bounds) - 1, np.int64)
    for at in range(len(hashes)):
        for byte in text[bounds[at] : bounds[at + 1]]:
            hashes[at] = mix(hashes[at], byte)
    return hashes


class EdgeSplit:
    """Numbers the edges of each split, without a list of them."""

    def __init__(self, store: Store, codes: np.ndarray) -> None:
        self._store, self.codes = store, codes
        self._counts = _running_counts(codes)
        self.sizes: list[int] = self._counts[:, -1].tolist()

    def edges(self, code: int, numbers: np.ndarray) -> np.ndarray:
        return _find(self.codes, self._counts[code], code, numbers)

    def pairs(self, code: int, numbers: np.ndarray) -> np.ndarray:
        """[2, n] ids: the source and the target of the split's edges with these numbers."""
        return ends_of(self._store, self.edges(code, numbers))


def ends_of(store: Store, edges: np.ndarray) -> np.ndarray:
    """[2, n] ids: the source and the target of each."""
    targets = np.searchsorted(store.indptr, edges, side="right") - 1
    return store.n_id[np.stack([store.source[edges], targets])]


def strangers(
    store: Store, ids: np.ndarray, counters: np.ndarray, count: int, key: int
) -> np.ndarray:
    """[n, count] ids: for each node, random others with no edge to or from it in any split.

    A node's draws depend on `key` and its counter. One joined to nearly all may get a neighbour.
    """
    arrays = (store.indptr, store.source, store.position)
    return _strangers(*arrays, ids, counters, count, key)


@kernel
def edges_between(indptr: np.ndarray, source: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The edges that join any of `pairs` [2, n], in either direction."""
    found = [0][:0]  # Numba needs to see the type.
    for at in range(pairs.shape[1]):
        for first, stop in _runs_between(indptr, source, pairs[0, at], pairs[1, at]):
            for edge in range(first, stop):
                found.append(edge)
    return np.array(found, np.int64)


@njit
def _runs_between(indptr: np.ndarray, source: np.ndarray, a: int, b: int) -> tuple[Any, Any]:
    return _run_of(indptr, source, a, b), _run_of(indptr, source, b, a)


@njit
def _run_of(indptr: np.ndarray, source: np.ndarray, tail: int, head: int) -> tuple[int, int]:
    first = stop = indptr[head] + np.searchsorted(source[indptr[head] : indptr[head + 1]], tail)
    while stop < indptr[head + 1] and source[stop] == tail:
        stop += 1
    return first, stop


@kernel
def _draw_codes(
    indptr: np.ndarray, source: np.ndarray, ids: np.ndarray, key: int, bounds: np.ndarray
) -> np.ndarray:
    codes = np.empty(len(source), np.int8)
    for node in range(len(ids)):
        for edge in range(indptr[node], indptr[node + 1]):
            a, b = ids[node], ids[source[edge]]
            share = fraction(mix(mix(key, min(a, b)), max(a, b)))
            codes[edge] = -1 if a == b else int(share > bounds[0]) + int(share > bounds[1])
    return codes


@kernel
def _mark_twins(indptr: np.ndarray, source: np.ndarray, codes: np.ndarray) -> None:
    for node in range(len(indptr) - 1):
        marked = -1
        for edge in range(indptr[node], indptr[node + 1]):
            other = int(source[edge])
            if not 0 < codes[edge] < _TWIN or other == marked:
                continue
            marked = other
            for first, stop in _runs_between(indptr, source, node, other):
                for twin in range(first, stop):
                    if codes[twin] <= 0:
                        codes[twin] = _TWIN


@kernel
def _running_counts(codes: np.ndarray) -> np.ndarray:
    """[splits, runs + 1]: each split's edges before each run."""
    counts = np.zeros((_TWIN, -(-len(codes) // _RUN) + 1), np.int64)
    for run in range(counts.shape[1] - 1):
        for code in range(_TWIN):
            counts[code, run + 1] = counts[code, run]
        for code in codes[run * _RUN : (run + 1) * _RUN]:
            if 0 <= code < _TWIN:
                counts[code, run + 1] += 1
    return counts


@kernel
def _find(codes: np.ndarray, counts: np.ndarray, code: int, numbers: np.ndarray) -> np.ndarray:
    edges = np.empty(len(numbers), np.int64)
    for at in range(len(numbers)):
        run = np.searchsorted(counts, numbers[at] + 1) - 1
        edge, seen = run * _RUN - 1, counts[run]
        while seen <= numbers[at]:
            edge += 1
            seen += codes[edge] == code
        edges[at] = edge
    return edges


@kernel
def _strangers(
    indptr: np.ndarray,
    source: np.ndarray,
    position: np.ndarray,
    ids: np.ndarray,
    counters: np.ndarray,
    count: int,
    key: int,
) -> np.ndarray:
    out = np.empty((len(ids), count), np.int64)
    for at in range(len(ids)):
        own, own_key = position[ids[at]], mix(key, counters[at])
        for k in range(count):
            for attempt in range(_TRIES):
                out[at, k] = below(mix(own_key, k * _TRIES + attempt), len(position))
                other = position[out[at, k]]
                into, out_of = _runs_between(indptr, source, own, other)
                if other != own and into[0] == into[1] and out_of[0] == out_of[1]:
                    break
    return out
