"""Recognising a bipartite graph, also where a few edges stray within a side.

No one test serves all graphs without a second copy of the edges, so three are tried in turn:

    _two_colours       edges in any direction, but no stray
    _roles             strays, if the edges lead one way
    _majority_colours  strays, if every edge has its reverse
"""

import numpy as np
from numba import njit

from halograph.kernels.jit import kernel
from halograph.splits import links
from halograph.store.format import Store

LEFT, NO_SIDE, RIGHT = range(3)
STRAY = 0.05  # The share of edges that may break a rule which the others keep.


def sides_of(store: Store, codes: np.ndarray) -> np.ndarray:
    """[nodes], by id: LEFT or RIGHT in a bipartite graph, and otherwise NO_SIDE.

    Edges whose `codes` are positive do not count. `codes` may be empty.
    """
    arrays = (store.indptr, store.source, store.e_id, codes)
    sides: np.ndarray = _two_colours(*arrays)
    if (sides == NO_SIDE).all():
        # The edges that --undirected adds come after the user's own.
        written = store.num_edges // 2 if store.origin.get("undirected") else store.num_edges
        sides = _roles(*arrays, written)
    if (sides == NO_SIDE).all() and not links.is_directed(store, codes):
        hubs_first = store.position[np.argsort(-np.diff(store.indptr)[store.position], stable=True)]
        sides = _majority_colours(*arrays, hubs_first)
    return np.asarray(sides[store.position])


@kernel
def _roles(
    indptr: np.ndarray, source: np.ndarray, e_id: np.ndarray, codes: np.ndarray, written: int
) -> np.ndarray:
    """[nodes]: the sides, if nearly all of the first `written` edges lead from nodes that are
    mostly sources to nodes that are mostly targets. So a few stray edges hide no sides."""
    lead = np.zeros(len(indptr) - 1, np.int64)  # Edges in, less edges out.
    edges = across = 0
    for is_counted in (False, True):
        for node in range(len(lead)):
            for edge in range(indptr[node], indptr[node + 1]):
                if (
                    e_id[edge] >= written
                    or source[edge] == node
                    or (codes.size and codes[edge] > 0)
                ):
                    continue
                if is_counted:
                    edges += 1
                    across += lead[source[edge]] < 0 < lead[node]
                else:
                    lead[node] += 1
                    lead[source[edge]] -= 1
    sides = np.full(len(lead), NO_SIDE, np.int8)
    if across >= (1 - STRAY) * edges:
        for node in range(len(lead)):
            sides[node] += np.sign(lead[node])
    return sides


@kernel
def _two_colours(
    indptr: np.ndarray, source: np.ndarray, e_id: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """[nodes]: by union-find, which ends at the first odd cycle. Self-loops do not count.

    In each component, the source of the edge that the user gave first is on the left.
    """
    count = len(indptr) - 1
    sides, parent = np.full(count, NO_SIDE, np.int8), np.arange(count)
    flipped = np.zeros(count, np.int8)  # Against the parent.
    first = np.full(count, -1)  # A root's earliest edge.
    for node in range(count):
        for edge in range(indptr[node], indptr[node + 1]):
            if source[edge] == node or (codes.size and codes[edge] > 0):
                continue
            (a, flip_a), (b, flip_b) = (
                _root(parent, flipped, node),
                _root(parent, flipped, np.int64(source[edge])),
            )
            if a == b and flip_a == flip_b:
                return sides
            if a != b:
                parent[a], flipped[a] = b, 1 ^ flip_a ^ flip_b
            for other in (edge, first[a]):
                if other >= 0 and (first[b] < 0 or e_id[other] < e_id[first[b]]):
                    first[b] = other
    for node in range(count):
        root, flip = _root(parent, flipped, node)
        if first[root] >= 0:
            is_left = flip == _root(parent, flipped, np.int64(source[first[root]]))[1]
            sides[node] = LEFT if is_left else RIGHT
    return sides


@njit
def _root(parent: np.ndarray, flipped: np.ndarray, node: int) -> tuple[int, int]:
    """The root, and whether the node is on the other side from it. It halves the path."""
    flip = 0
    while parent[node] != node:
        flipped[node] ^= flipped[parent[node]]
        parent[node] = parent[parent[node]]
        flip ^= flipped[node]
        node = parent[node]
    return node, flip


@kernel
def _majority_colours(
    indptr: np.ndarray, source: np.ndarray, e_id: np.ndarray, codes: np.ndarray, roots: np.ndarray
) -> np.ndarray:
    """[nodes], for edges that are written both ways. Breadth first from `roots`, each node takes
    the side opposite to most of its neighbours so far, and then once more to most of all.

    A tree has two sides whatever it stands for, so strays count among the edges that close cycles.
    """
    count = len(roots)
    sides, queue = np.full(count, NO_SIDE, np.int8), np.empty(count, np.int64)
    is_queued, closing, strays = np.zeros(count, np.bool_), 0, 0
    for root in roots:
        if is_queued[root]:
            continue
        queue[0], is_queued[root], done, size, first = root, True, 0, 1, -1
        while done < size:
            node, done = queue[done], done + 1
            sides[node] = _opposite_side(indptr, source, codes, sides, node)[0]
            for edge in range(indptr[node], indptr[node + 1]):
                if source[edge] == node or (codes.size and codes[edge] > 0):
                    continue
                closing += 1
                if first < 0 or e_id[edge] < e_id[first]:
                    first = edge
                if not is_queued[source[edge]]:
                    queue[size], is_queued[source[edge]], size = source[edge], True, size + 1
        closing -= 2 * (size - 1)
        for node in queue[:size]:
            sides[node], against = _opposite_side(indptr, source, codes, sides, node)
            strays += against
        if first < 0:
            sides[root] = NO_SIDE
        elif sides[source[first]] == RIGHT:  # As in `_two_colours`.
            sides[queue[:size]] = RIGHT - sides[queue[:size]]
    if strays > STRAY * closing:
        sides[:] = NO_SIDE
    return sides


@njit
def _opposite_side(
    indptr: np.ndarray, source: np.ndarray, codes: np.ndarray, sides: np.ndarray, node: int
) -> tuple[int, int]:
    """The side on which the node has fewer neighbours, and how many it has there."""
    left = right = 0
    for edge in range(indptr[node], indptr[node + 1]):
        if source[edge] != node and not (codes.size and codes[edge] > 0):
            left += sides[source[edge]] == LEFT
            right += sides[source[edge]] == RIGHT
    return (RIGHT, right) if right < left else (LEFT, left)
