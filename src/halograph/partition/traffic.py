"""Counting what a placement's plans would send, without making them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from halograph.base.indices import index_dtype
from halograph.kernels.jit import kernel
from halograph.partition.plan import Pattern, covered_from_right


class Traffic(NamedTuple):
    """One forward product. All are [workers]. The backward one swaps sent and received."""

    edges: np.ndarray  # Into the worker's nodes.
    cut_in: np.ndarray  # Those of them that come from another worker.
    rows_sent: np.ndarray
    rows_received: np.ndarray
    sums_sent: np.ndarray  # The rows that are partial sums.
    sums_received: np.ndarray
    halo_rows: np.ndarray  # What it would receive without partial sums.
    peers: np.ndarray  # The workers that it receives from.


class Received(NamedTuple):
    """By one worker, in one forward product."""

    rows: np.ndarray  # [workers]: from each.
    sums: np.ndarray  # [workers]: those that are partial sums.
    cut_edges: int
    halo_rows: int


def count_traffic(
    graph: Pattern, owner: np.ndarray, num_workers: int, targets: np.ndarray, threads: int = 1
) -> Traffic:
    """For the edges into `targets`, a mask [nodes]. `graph` gives each node's sources."""
    nodes = np.flatnonzero(targets)
    nodes = nodes[np.argsort(owner[nodes], kind="stable")]
    bounds = np.searchsorted(owner[nodes], np.arange(num_workers + 1))
    edges = np.bincount(owner[nodes], np.diff(graph.indptr)[nodes], num_workers).astype(np.int64)

    def count(rank: int) -> Received:
        return count_received(graph, owner, num_workers, nodes[bounds[rank] : bounds[rank + 1]])

    traffic = Traffic(edges, *np.zeros((7, num_workers), np.int64))
    ranks = np.flatnonzero(edges if num_workers > 1 else [])
    pool = ThreadPoolExecutor(threads)
    try:
        for rank, received in zip(ranks, pool.map(count, ranks), strict=True):
            traffic.cut_in[rank] = received.cut_edges
            traffic.rows_received[rank] = received.rows.sum()
            traffic.rows_sent[:] += received.rows
            traffic.sums_received[rank] = received.sums.sum()
            traffic.sums_sent[:] += received.sums
            traffic.halo_rows[rank] = received.halo_rows
            traffic.peers[rank] = np.count_nonzero(received.rows)
    finally:
        pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for all workers.
    return traffic


def count_received(
    graph: Pattern, owner: np.ndarray, num_workers: int, rows: np.ndarray
) -> Received:
    """For the edges into `rows`, which have one owner."""
    edges = int((graph.indptr[rows + 1] - graph.indptr[rows]).sum())
    left, right, peers = np.empty((3, edges), index_dtype(edges))
    numbers = np.zeros(len(owner), left.dtype)
    arrays = (*graph.read_only(), owner, num_workers, rows, numbers, left, right, peers)
    cut, halo, sums = _number_cut(*arrays)
    left, right, peers = left[:cut], right[:cut], peers[:sums]
    is_summed = covered_from_right(left, right) if cut else np.zeros(0, bool)
    is_made, holders = np.zeros(sums, bool), np.full(halo, num_workers)
    is_made[right[is_summed]] = True
    holders[left[~is_summed]] = peers[right[~is_summed]]
    made = np.bincount(peers[is_made], minlength=num_workers)
    fetched = np.bincount(holders[holders < num_workers], minlength=num_workers)
    return Received(made + fetched, made, cut, halo)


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
