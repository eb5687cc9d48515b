"""The pairs that a link model must score below its edges.

A negative is an edge with an end replaced. Those for training are drawn as if no held-out edge
existed: a model that never met those pairs as negatives would learn which they are.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from halograph.base.indices import index_dtype
from halograph.kernels.draws.corrupt import corrupt
from halograph.kernels.jit import kernel
from halograph.splits import links
from halograph.splits.sides import STRAY, sides_of
from halograph.store.format import Store

# The ends to replace. With EITHER_END, which teaches direction, an edge's reverse is a negative.
TARGET, EITHER_END, BOTH_ENDS = range(3)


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
        return sides_of(self._store, self._codes[:0])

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
            pools = self.pools(scoring)
        store, codes = self._store, self._codes[:0] if scoring else self._codes
        arrays = (store.indptr, store.source, codes, store.position, *pools)
        rules = (ends == EITHER_END, ends == BOTH_ENDS, self.order(scoring))
        return corrupt(*arrays, np.ascontiguousarray(pairs), counters, count, key, *rules)

    def pools(self, scoring: bool) -> _Pools:
        return self._for_scoring if scoring else self._for_training

    def order(self, scoring: bool) -> int:
        """1 if a negative must lead to a later id, -1 if to an earlier one, and otherwise 0."""
        return self._order if scoring else 0

    @cached_property
    def _order(self) -> int:
        """Where each edge is listed from its lower id, say, so must a scored negative be."""
        return int(_order(self._store.indptr, self._store.source, self._store.n_id))

    @cached_property
    def _for_training(self) -> _Pools:
        """Any node that is not known to be on the other side."""
        reach = [[range(first, stop)] * 2 for first, stop in ((0, 2), (0, 3), (1, 3))]
        return _Pools.of(
            sides_of(self._store, self._codes), np.arange(self._store.num_nodes), reach
        )

    @cached_property
    def _for_scoring(self) -> _Pools:
        """A node of the same side, with training edges out and in just if the replaced one has.

        So a user never stands in for an item or a tag. And a node without any may be in the graph
        only because of a held-out edge, which gives it away.
        """
        store = self._store
        group = 4 * self.sides + links.training_roles(store, self._codes)[store.position]
        reach = [[range(g, g + 1), range(g - g % 4, g - g % 4 + 4)] for g in range(12)]
        return _Pools.of(group, np.arange(store.num_nodes), reach)


@kernel
def _order(indptr: np.ndarray, source: np.ndarray, n_id: np.ndarray) -> int:
    """1 if nearly all edges lead to a later node, -1 if to an earlier one, and otherwise 0."""
    edges = lead = 0
    for node in range(len(n_id)):
        for edge in range(indptr[node], indptr[node + 1]):
            way = np.sign(n_id[node] - n_id[source[edge]])
            edges, lead = edges + abs(way), lead + way
    return np.sign(lead) if abs(lead) >= (1 - 2 * STRAY) * edges else 0
