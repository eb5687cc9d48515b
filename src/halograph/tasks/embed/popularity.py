"""The baseline for triples: an answer scores as often as training has it for that relation."""

import numpy as np
import scipy.sparse

from halograph.cluster import group
from halograph.cluster.communicator import host_tensor
from halograph.store.format import Store
from halograph.tasks.embed.filtered import EDGES, QUERIES, Queries, triples_at, with_inverses


def popularity_ranks(store: Store, codes: np.ndarray, queries: Queries) -> np.ndarray:
    """Collective: [queries], filtered as a model's are. Each worker counts its own entities."""
    relations, workers, rank = store.num_types or 1, group.num_workers(), group.rank()
    owned = len(range(rank, store.num_nodes, workers))
    counts = scipy.sparse.csr_array((2 * relations, store.num_nodes // workers + 1), dtype=np.int64)
    for first in range(0, store.num_edges, EDGES):
        edges = first + np.flatnonzero(codes[first : first + EDGES] == 0)
        _, relation, answer = with_inverses(triples_at(store, edges), relations)
        own = answer % workers == rank
        places = (relation[own], answer[own] // workers)
        counts += scipy.sparse.csr_array((np.ones(own.sum(), np.int64), places), counts.shape)

    relation, answer = queries.relation, queries.answer
    own_true = counts[relation, answer // workers] * (answer % workers == rank)
    true = _summed(own_true).astype(np.int64)
    # One ascending array has each relation's counts in turn.
    span = store.num_edges + 1
    ordered = np.sort(np.arange(2 * relations).repeat(np.diff(counts.indptr)) * span + counts.data)
    low, high = (np.searchsorted(ordered, relation * span + true, way) for way in ("left", "right"))
    unseen = owned - np.diff(counts.indptr)[relation]
    beaten = counts.indptr[relation + 1] - high + np.where(true > 0, high - low, unseen) / 2
    for first in range(0, len(true), QUERIES):
        part = slice(first, first + QUERIES)
        if (known := queries.known(part)).nnz:
            gaps = counts[relation[part][known.row], known.col] - true[part][known.row]
            beaten[part] -= np.bincount(known.row, (np.sign(gaps) + 1) / 2, len(true[part]))
    return _summed(beaten) + 1


def _summed(numbers: np.ndarray) -> np.ndarray:
    return group.all_reduce(host_tensor(numbers.tolist())).numpy()
