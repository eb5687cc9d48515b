"""The pairs that a link model must score below its edges.

A negative is an edge with an end replaced. Those for training are drawn as if no held-out edge
existed: a model that never met those pairs as negatives would learn which they are.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import njit

from halograph.indices import index_dtype
from halograph.kernels.hashing import below, mix
from halograph.kernels.jit import kernel
from halograph.store import links
from halograph.store.format import Store
from halograph.store.links import run_of

# The ends to replace. With EITHER_END, which teaches direction, an edge's reverse is a negative.
TARGET, EITHER_END, BOTH_ENDS = range(3)
LEFT, NO_SIDE, RIGHT = range(3)
_REVERSED = 8  # With EITHER_END, one negative in so many is first tried as the edge's reverse.
_STRAY = 0.05  # The share of edges that may break the rule in a graph that counts as bipartite.
_TRIES = 16  # To find two nodes that no edge joins.


class _Pools(NamedTuple):
    """The nodes that may replace a node. All are ids."""

    group: np.ndarray  # [nodes]
    members: np.ndarray  # By group.
    ranges: np.ndarray  # [groups, 2, 2]: of `members`, for the first tries and for the last.

    @classmethod
    def of(cls, group: np.ndarray, members: np.ndarray, reach: list[list[range]]) -> "_Pools":
        """`reach` has, for each group, the groups to try first and those to try last."""
        members = members[np.argsort(group[members], kind="stable")]
        bounds = np.searchsorted(group[members], np.arange(len(reach) + 1))
        ranges = bounds[np.array([[(each.start, each.stop) for each in two] for two in reach])]
        return cls(group, members.astype(index_dtype(len(group))), ranges)


class Negatives:
    """For one split of a store's edges. `codes` is [edges], or empty if none is held out."""

    def __init__(self, store: Store, codes: np.ndarray) -> None:
        store.check_positions("source", store.source)
        self._store, self._codes = store, codes

    @cached_property
    def sides(self) -> np.ndarray:
        """[nodes], by id: LEFT or RIGHT in a bipartite graph, and otherwise NO_SIDE."""
        return self._sides(self._codes[:0])

    def draw(
        self,
        pairs: np.ndarray,
        counters: np.ndarray,
        count: int,
        key: int,
        ends: int,
        scoring: bool,
        candidates: np.ndarray,
    ) -> np.ndarray:
        """[2, n, count] ids, for `pairs` [2, n]. A pair's depend on `key` and its counter.

        No training edge joins them; for `scoring`, no edge at all. A node that is joined to nearly
        all may get a neighbour. New ends come from the `candidates`, if there are any.
        """
        if len(candidates):
            own_side = [[range(side, side + 1)] * 2 for side in range(3)]
            pools = _Pools.of(self.sides, candidates, own_side)
        else:
            pools = self._for_scoring if scoring else self._for_training
        store, codes = self._store, self._codes[:0] if scoring else self._codes
        arrays = (store.indptr, store.source, codes, store.position, *pools)
        return _draw(*arrays, np.ascontiguousarray(pairs), counters, count, key, ends)

    @cached_property
    def _for_training(self) -> _Pools:
        """Any node that is not known to be on the other side."""
        reach = [[range(first, stop)] * 2 for first, stop in ((0, 2), (0, 3), (1, 3))]
        return _Pools.of(self._sides(self._codes), np.arange(self._store.num_nodes), reach)

    @cached_property
    def _for_scoring(self) -> _Pools:
        """A node of the same side, which has a training edge only if the replaced one has.

        A node without one may be in the graph only because of a held-out edge, which gives it away.
        """
        store = self._store
        group = 2 * self.sides + links.has_training_edge(store, self._codes)[store.position]
        reach = [[range(g, g + 1), range(g - g % 2, g - g % 2 + 2)] for g in range(6)]
        return _Pools.of(group, np.arange(store.num_nodes), reach)

    def _sides(self, codes: np.ndarray) -> np.ndarray:
        store = self._store
        arrays = (store.indptr, store.source, store.e_id, codes)
        sides: np.ndarray = _two_colours(*arrays)
        if (sides == NO_SIDE).all():
            # The edges that --undirected adds come after the user's own.
            written = store.num_edges // 2 if store.origin.get("undirected") else store.num_edges
            sides = _roles(*arrays, written)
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
    if across >= (1 - _STRAY) * edges:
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
def _draw(
    indptr: np.ndarray,
    source: np.ndarray,
    codes: np.ndarray,
    position: np.ndarray,
    group: np.ndarray,
    members: np.ndarray,
    ranges: np.ndarray,
    pairs: np.ndarray,
    counters: np.ndarray,
    count: int,
    key: int,
    ends: int,
) -> np.ndarray:
    out = np.empty((2, len(counters), count), np.int64)
    for at in range(len(counters)):
        for k in range(count):
            own_key = mix(mix(key, counters[at]), k)
            replaced = below(own_key, 2) if ends == EITHER_END else 1
            # In a bipartite graph, no other negative would ever lead back.
            is_reversed = ends == EITHER_END and below(mix(own_key, 2 * _TRIES), _REVERSED) == 0
            for attempt in range(_TRIES):
                for end in range(2):
                    node = pairs[end, at]
                    first = ranges[group[node], 2 * attempt // _TRIES, 0]
                    size = ranges[group[node], 2 * attempt // _TRIES, 1] - first
                    if is_reversed and attempt == 0:
                        node = pairs[1 - end, at]
                    elif size and (end == replaced or ends == BOTH_ENDS):
                        node = members[first + below(mix(own_key, 2 * attempt + end), size)]
                    out[end, at, k] = node
                a, b = position[out[0, at, k]], position[out[1, at, k]]
                if not (
                    a == b
                    or _leads(indptr, source, codes, a, b)
                    or (ends != EITHER_END and _leads(indptr, source, codes, b, a))
                ):
                    break
    return out


@njit
def _leads(indptr: np.ndarray, source: np.ndarray, codes: np.ndarray, a: int, b: int) -> bool:
    """Whether an edge that is not held out leads from a to b. A pair is held out whole."""
    first, stop = run_of(indptr, source, a, b)
    return first < stop and not (codes.size > 0 and codes[first] > 0)
