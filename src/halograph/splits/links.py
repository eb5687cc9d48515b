"""Which edges train, validate and test a link model.

The edges between two nodes, whatever their direction and number, are held out together. Nodes
and edges are positions in the store, unless they are called ids.
"""

import numpy as np
from numba import njit

from halograph.kernels.draws.hashing import fraction, key_of, mix
from halograph.kernels.jit import kernel
from halograph.splits.keys import id_numbers
from halograph.store.format import SPLITS, Store

_SHARES = (0.85, 0.05)  # Of the joined pairs, for training and validation, if no split is given.
_TWIN = len(SPLITS)  # The code of an edge beside a held-out one. It is in no split.
_STRIDE = 256  # Edges between two running counts.
_Run = tuple[int, int]  # Of edges: the first and the stop.


def link_codes(store: Store, seed: int) -> np.ndarray:
    """[edges]: an index into SPLITS, or -1. An edge with a positive code carries no message."""
    store.check_positions("source", store.source)
    if (given := store.edges("edge_split")) is None:
        # Ids, and not their order, so that a pair keeps its part when the graph changes.
        ids, key = id_numbers(store.ids())[store.n_id], key_of(seed, "edge split")
        return _draw_codes(store.indptr, store.source, ids, key, np.cumsum(_SHARES))
    codes = given.copy()
    _mark_twins(store.indptr, store.source, codes)
    return codes


def training_roles(store: Store, codes: np.ndarray) -> np.ndarray:
    """[nodes]: 1 for a source of edges that are not held out, 2 for a target, 3 for both, or 0.

    `codes` may be empty.
    """
    return _training_roles(store.indptr, store.source, codes)


def is_directed(store: Store, codes: np.ndarray) -> bool:
    """Whether any edge that carries messages lacks its reverse."""
    if store.origin.get("undirected"):
        return False
    return bool(_lacks_a_reverse(store.indptr, store.source, codes))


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
def _runs_between(indptr: np.ndarray, source: np.ndarray, a: int, b: int) -> tuple[_Run, _Run]:
    return run_of(indptr, source, a, b), run_of(indptr, source, b, a)


@njit
def run_of(indptr: np.ndarray, source: np.ndarray, tail: int, head: int) -> _Run:
    """The edges from `tail` to `head`."""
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
    counts = np.zeros((_TWIN, -(-len(codes) // _STRIDE) + 1), np.int64)
    for run in range(counts.shape[1] - 1):
        for code in range(_TWIN):
            counts[code, run + 1] = counts[code, run]
        for code in codes[run * _STRIDE : (run + 1) * _STRIDE]:
            if 0 <= code < _TWIN:
                counts[code, run + 1] += 1
    return counts


@kernel
def _find(codes: np.ndarray, counts: np.ndarray, code: int, numbers: np.ndarray) -> np.ndarray:
    edges = np.empty(len(numbers), np.int64)
    for at in range(len(numbers)):
        run = np.searchsorted(counts, numbers[at] + 1) - 1
        edge, seen = run * _STRIDE - 1, counts[run]
        while seen <= numbers[at]:
            edge += 1
            seen += codes[edge] == code
        edges[at] = edge
    return edges


@kernel
def _training_roles(indptr: np.ndarray, source: np.ndarray, codes: np.ndarray) -> np.ndarray:
    roles = np.zeros(len(indptr) - 1, np.int8)
    for node in range(len(roles)):
        for edge in range(indptr[node], indptr[node + 1]):
            if not (codes.size and codes[edge] > 0):
                roles[source[edge]] |= 1
                roles[node] |= 2
    return roles


@kernel
def _lacks_a_reverse(indptr: np.ndarray, source: np.ndarray, codes: np.ndarray) -> bool:
    for node in range(len(indptr) - 1):
        for edge in range(indptr[node], indptr[node + 1]):
            if codes[edge] <= 0:
                back = source[indptr[source[edge]] : indptr[source[edge] + 1]]
                place = np.searchsorted(back, node)
                if place == len(back) or back[place] != node:
                    return True
    return False
