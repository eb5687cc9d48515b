"""Scores for pairs that need no model, from the edges that carry messages."""

import numpy as np
import scipy.sparse

from halograph.base.indices import index_dtype
from halograph.kernels.jit import kernel
from halograph.store.format import Store


def heuristic_scores(
    store: Store, codes: np.ndarray, pairs: np.ndarray, directed: bool
) -> dict[str, np.ndarray]:
    """[n] each, for positions `pairs` [2, n]. It holds only the edges of their ends."""
    width = np.promote_types(store.source.dtype, index_dtype(store.num_edges))
    arrays = (codes <= 0, store.source.astype(width, copy=False), store.indptr.astype(width))
    graph = scipy.sparse.csr_array(arrays, (store.num_nodes, store.num_nodes))
    nodes, places = np.unique(pairs, return_inverse=True)
    source, target = places.reshape(pairs.shape)
    into = _distinct(graph[nodes])
    out_of = _distinct(graph[:, nodes].T.tocsr()) if directed else into
    near = _distinct(into + out_of) if directed else into
    return {
        "popularity": (np.diff(out_of.indptr)[source] + 1.0) * (np.diff(into.indptr)[target] + 1.0),
        "common_neighbours": _count_common(near.indptr, near.indices, source, target),
    }


def _distinct(rows: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    rows.eliminate_zeros()
    rows.sum_duplicates()
    return rows


@kernel
def _count_common(
    indptr: np.ndarray, indices: np.ndarray, source: np.ndarray, target: np.ndarray
) -> np.ndarray:
    counts = np.zeros(len(source))
    for at in range(len(source)):
        few = indices[indptr[source[at]] : indptr[source[at] + 1]]
        many = indices[indptr[target[at]] : indptr[target[at] + 1]]
        if len(few) > len(many):  # So a hub costs only its logarithm.
            few, many = many, few
        for node in few:
            place = np.searchsorted(many, node)
            counts[at] += place < len(many) and many[place] == node
    return counts
