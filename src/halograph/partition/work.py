"""Counting the work that a placement gives each worker."""

from typing import NamedTuple

import numpy as np

from halograph.kernels.jit import kernel
from halograph.partition.plan import Pattern

# A layer takes one of two routes. With the halo, a cut edge is its target's work, and each source
# row travels. With the cover, it is the work of the end that has fewer, and a message travels.
KINDS = (
    "step",
    "node",
    "local_edge",
    "cut_edge",
    "halo_row",
    "sent_row",
    "covered_edge",
    "message",
)
STEP, NODE, LOCAL_EDGE, CUT_EDGE, HALO_ROW, SENT_ROW, COVERED_EDGE, MESSAGE = range(len(KINDS))


class Work(NamedTuple):
    counts: np.ndarray  # [workers, KINDS]
    of_nodes: np.ndarray  # [nodes]: the cost that each brings its owner.


def count_work(graph: Pattern, owner: np.ndarray, num_workers: int, unit: np.ndarray) -> Work:
    """`unit` [KINDS] is the cost of one of each. The cover is estimated, without a matching."""
    counts, of_nodes = np.zeros((num_workers, len(KINDS))), np.zeros(len(owner))
    counts[:, STEP] = 1
    _count(*graph.read_only(), owner, np.argsort(owner, kind="stable"), unit, counts, of_nodes)
    return Work(counts, of_nodes)


@kernel
def _count(
    indptr: np.ndarray,
    sources: np.ndarray,
    owner: np.ndarray,
    by_worker: np.ndarray,
    unit: np.ndarray,
    counts: np.ndarray,
    of_nodes: np.ndarray,
) -> None:
    def add(node: int, kind: int, amount: int) -> None:
        counts[owner[node], kind] += amount
        of_nodes[node] += unit[kind] * amount

    cut_in, cut_out = np.zeros(len(owner), np.int32), np.zeros(len(owner), np.int32)
    for node in range(len(owner)):
        home, cut = owner[node], 0
        for edge in range(indptr[node], indptr[node + 1]):
            other = np.uint64(sources[np.uint64(edge)])
            is_cut = owner[other] != home
            cut += is_cut
            cut_out[other] += is_cut
        cut_in[node] = cut
        add(node, NODE, 1)
        add(node, CUT_EDGE, cut)
        add(node, LOCAL_EDGE, indptr[node + 1] - indptr[node] - cut)

    # The last worker to read each row or to fetch it, and the last node that each worker sums for.
    reader, fetcher = np.full(len(owner), -1, np.int16), np.full(len(owner), -1, np.int16)
    summed_for = np.full(len(counts), -1)
    for node in by_worker:
        home = owner[node]
        for edge in range(indptr[node], indptr[node + 1] if cut_in[node] else 0):
            source = int(sources[np.uint64(edge)])
            if owner[source] == home:
                continue
            if reader[source] != home:
                reader[source] = home
                add(node, HALO_ROW, 1)
                add(source, SENT_ROW, 1)
            if cut_out[source] >= cut_in[node]:
                is_new, fetcher[source] = fetcher[source] != home, home
                add(node, COVERED_EDGE, 1)
            else:
                is_new, summed_for[owner[source]] = summed_for[owner[source]] != node, node
                add(source, COVERED_EDGE, 1)
            if is_new:
                add(node, MESSAGE, 1)
                add(source, MESSAGE, 1)
