"""Which worker owns which nodes.

Neighbouring blocks are close in the graph, so a placement starts as one run of the store's order
per worker. Moving a border then moves only the nodes beside it. The borders are then refined.
"""

from functools import cached_property

import numpy as np

from halograph.partition import borders
from halograph.partition.costs import NODE_COST, Costs
from halograph.partition.plan import Pattern

# Refining holds a reversed copy of the edges on one worker, so larger graphs keep their runs.
MOST_REFINED_EDGES = 2**28
_SLACK = 0.005  # How much of the balance refining may trade for a smaller cut.
_NODE_SIZE = 300  # A node's activations take about as much memory as this many edges.


def sizes(degree: np.ndarray) -> np.ndarray:
    """[nodes]: memory, in a unit of about one edge."""
    return (degree + _NODE_SIZE).astype(np.float64)


def even_runs(indptr: np.ndarray, num_workers: int, node_cost: float = NODE_COST) -> np.ndarray:
    """[nodes]: each node's owner, as runs of equal guessed cost."""
    degree, zeros = np.diff(indptr), np.zeros(num_workers)
    weights = np.stack([degree + node_cost, sizes(degree)])
    return _runs(weights, zeros + 1, zeros, zeros + np.inf)[0]


class Placer:
    """Finds placements of one graph, given as each node's sources."""

    def __init__(self, graph: Pattern, num_workers: int) -> None:
        self._graph, self._num_workers = graph, num_workers
        self._refines = num_workers > 1 and len(graph.columns) <= MOST_REFINED_EDGES
        self.degree = np.diff(graph.indptr)

    def place(self, costs: Costs, most_size: np.ndarray | None = None) -> np.ndarray:
        """[nodes]: the owners that minimise the slowest worker's predicted time.

        No worker's `sizes` add up to more than its `most_size` [workers], if that can be helped.
        """
        weights = np.stack([costs.of_nodes(self.degree), sizes(self.degree)])
        unlimited = np.full(self._num_workers, np.inf)
        if most_size is None or most_size.sum() < weights[1].sum():
            most_size = unlimited
        owner, limits = _runs(weights, costs.speed, np.zeros(self._num_workers), most_size)
        if costs.message:  # Traffic depends on the borders, so it joins in a second round.
            traffic = costs.message * self.messages(owner)
            owner, limits = _runs(weights, costs.speed, traffic, most_size)
        if self._refines:
            limits = np.stack([limits * (1 + _SLACK), most_size])
            borders.refine(self._graph, self._targets, owner, weights, limits)
        return owner

    def messages(self, owner: np.ndarray) -> np.ndarray:
        """[workers]: about how many rows each would send and receive in one product."""
        if self._refines:
            return borders.estimated_messages(self._graph, self._targets, owner, self._num_workers)
        sums = borders.readers(self._graph, owner, self._num_workers)
        return sums.sum(0) + sums.sum(1)

    @cached_property
    def _targets(self) -> Pattern:
        return borders.reversed_edges(self._graph)


def _runs(
    weights: np.ndarray, speed: np.ndarray, overhead: np.ndarray, most_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The runs with the least largest cost / speed + overhead, and the cost that each may have.

    `weights` are [2, nodes]: costs and sizes. The time is found by bisection.
    """
    nodes = weights.shape[1]
    cost, size = np.concatenate([np.zeros((2, 1)), np.cumsum(weights, axis=1)], axis=1)

    def stops(time: float) -> list[int]:
        at, found = 0, []
        for budget, room in zip(np.maximum((time - overhead) * speed, 0), most_size, strict=True):
            by_cost = cost.searchsorted(cost[at] + budget, "right")
            at = int(min(by_cost, size.searchsorted(size[at] + room, "right"))) - 1
            found.append(at)
        return found

    low, high = 0.0, 2 * (cost[-1] / speed.min() + overhead.max())
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if stops(middle)[-1] == nodes else (middle, high)
    lengths = np.diff([0, *stops(high)[:-1], nodes])
    return np.repeat(np.arange(len(speed), dtype=np.int16), lengths), (high - overhead) * speed
