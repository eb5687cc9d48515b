"""Refining the borders of a placement: moving nodes so that fewer edges are cut."""

import numpy as np
import scipy.sparse

from halograph.kernels.jit import kernel
from halograph.partition.plan import Pattern

# In each sweep, the share of its edges that must be cut for a node to move. Room is scarce, so
# the nodes that gain most go first.
_SWEEPS = (0.8, 0.65, 0.5, 0.5, 0.5)


def refine(graph: Pattern, owner: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> None:
    """Move nodes, in place, to the worker that has most of their neighbours.

    `weights` [2, nodes] are a node's time and memory. No move takes a
    worker past its `limits` [2, workers].
    """
    edges = (*graph.read_only(), *_reversed_edges(graph).read_only())
    room = limits - np.stack([np.bincount(owner, weight, limits.shape[1]) for weight in weights])
    unsettled = np.ones(len(owner), bool)
    for least_cut in _SWEEPS:
        _sweep(*edges, owner, weights, room, unsettled, least_cut)


def _reversed_edges(graph: Pattern) -> Pattern:
    """Each node's targets, given each node's sources."""
    size = len(graph.indptr) - 1
    arrays = (np.zeros(len(graph.columns), np.int8), graph.columns, graph.indptr)
    flipped = scipy.sparse.csr_matrix(arrays, (size, size)).tocsc()
    return Pattern(
        flipped.indptr.astype(np.int64), flipped.indices.astype(graph.columns.dtype, copy=False)
    )


@kernel
def _sweep(
    in_ptr: np.ndarray,
    sources: np.ndarray,
    out_ptr: np.ndarray,
    targets: np.ndarray,
    owner: np.ndarray,
    weights: np.ndarray,
    room: np.ndarray,
    unsettled: np.ndarray,
    least_cut: float,
) -> None:
    links = np.zeros(room.shape[1], np.int64)
    for node in range(len(owner)):
        if not unsettled[node]:
            continue
        sides = (
            sources[in_ptr[node] : in_ptr[node + 1]],
            targets[out_ptr[node] : out_ptr[node + 1]],
        )
        home = best = owner[node]
        unsettled[node], away = False, 0
        for side in sides:
            for other in side:
                away += owner[np.uint64(other)] != home
        degree = len(sides[0]) + len(sides[1])
        if away <= least_cut * degree:
            unsettled[node] = 2 * away > degree
            continue
        for worker in range(len(links)):
            links[worker] = 0
        for side in sides:
            for other in side:
                links[owner[other]] += other != node
        for worker in range(len(links)):
            if links[worker] > links[best]:
                if weights[0, node] <= room[0, worker] and weights[1, node] <= room[1, worker]:
                    best = worker
                else:
                    unsettled[node] = True  # There may be room in the next sweep.
        if best != home:
            owner[node] = best
            for kind in range(2):
                room[kind, home] += weights[kind, node]
                room[kind, best] -= weights[kind, node]
            for side in sides:
                for other in side:
                    unsettled[other] = True
