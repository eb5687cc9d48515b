"""Counting what a placement's plans would send, without making them.

A minimum vertex cover is as large as a maximum matching, between each pair of workers too. So
the counts are exact, though they do not say which rows travel.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from halograph.indices import index_dtype
from halograph.kernels.jit import kernel
from halograph.partition.plan import Pattern


class Traffic(NamedTuple):
    """One forward product. All are [workers]. The backward one swaps sent and received."""

    edges: np.ndarray  # Into the worker's nodes.
    cut_in: np.ndarray  # Those of them that come from another worker.
    cut_out: np.ndarray  # From its nodes into other workers'.
    rows_sent: np.ndarray
    rows_received: np.ndarray
    halo_rows: np.ndarray  # What it would receive without partial sums.
    peers: np.ndarray  # The workers that it receives from.


def count_traffic(
    graph: Pattern, owner: np.ndarray, num_workers: int, targets: np.ndarray, threads: int = 1
) -> Traffic:
    """For the edges into `targets`, a mask [nodes]. `graph` gives each node's sources."""
    nodes = np.flatnonzero(targets)
    nodes = nodes[np.argsort(owner[nodes], kind="stable")]
    bounds = np.searchsorted(owner[nodes], np.arange(num_workers + 1))
    edges = np.bincount(owner[nodes], np.diff(graph.indptr)[nodes], num_workers).astype(np.int64)

    def count(rank: int) -> tuple[np.ndarray, np.ndarray, int]:
        rows = nodes[bounds[rank] : bounds[rank + 1]]
        return _count_worker(graph, owner, num_workers, rows, edges[rank])

    traffic = Traffic(edges, *np.zeros((6, num_workers), np.int64))
    ranks = np.flatnonzero(edges if num_workers > 1 else [])
    pool = ThreadPoolExecutor(threads)
    try:
        for rank, (cut, messages, halo) in zip(ranks, pool.map(count, ranks), strict=True):
            traffic.cut_in[rank] = cut.sum()
            traffic.cut_out[:] += cut
            traffic.rows_received[rank] = messages.sum()
            traffic.rows_sent[:] += messages
            traffic.halo_rows[rank] = halo
            traffic.peers[rank] = np.count_nonzero(messages)
    finally:
        pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for all workers.
    return traffic


def _count_worker(
    graph: Pattern, owner: np.ndarray, num_workers: int, rows: np.ndarray, edges: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """The cut edges [workers] and the messages [workers] from each peer, and the halo's size."""
    left, right, peers = np.empty((3, edges), index_dtype(edges))
    numbers = np.zeros(len(owner), left.dtype)
    cut, halo, sums = _number_cut(*graph, owner, num_workers, rows, numbers, left, right, peers)
    left, right, peers = left[:cut], right[:cut], peers[:sums]
    matrix = scipy.sparse.csr_matrix((np.ones(cut, bool), (left, right)), (halo, sums))
    matched = maximum_bipartite_matching(matrix, perm_type="row") >= 0
    return (
        np.bincount(peers[right], minlength=num_workers),
        np.bincount(peers[matched], minlength=num_workers),
        halo,
    )


@kernel
def _number_cut(
    indptr: np.ndarray,
    sources: np.ndarray,
    owner: np.ndarray,
    num_workers: int,
    rows: np.ndarray,
    numbers: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    peers: np.ndarray,
) -> tuple[int, int, int]:
    """Number each cut edge's source in `left` and its partial sum in `right`, without sorting.

    `peers` gets the worker that would make each partial sum, and `numbers` [nodes] starts as
    zeros. Returns how many cut edges, sources and partial sums there are.
    """
    last_row, last_sum = np.full(num_workers, -1), np.full(num_workers, -1)
    cut = halo = sums = 0
    for row in rows:
        for edge in range(indptr[row], indptr[row + 1]):
            source = sources[edge]
            peer = owner[source]
            if peer == owner[row]:
                continue
            if numbers[source] == 0:
                halo += 1
                numbers[source] = halo
            if last_row[peer] != row:
                last_row[peer], last_sum[peer], peers[sums] = row, sums, peer
                sums += 1
            left[cut], right[cut] = numbers[source] - 1, last_sum[peer]
            cut += 1
    return cut, halo, sums
