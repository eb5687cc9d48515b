"""Placements that give each worker one run of the store's order.

Neighbouring blocks are close in the graph, so any run is a good part.
"""

import numpy as np

from halograph.partition.costs import NODE_COST


def even_runs(indptr: np.ndarray, num_workers: int, node_cost: float = NODE_COST) -> np.ndarray:
    """[nodes]: each node's owner, as runs of equal guessed cost."""
    return runs(np.diff(indptr) + node_cost, np.ones(num_workers))


def runs(costs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[nodes]: runs of `costs` [nodes] in proportion to `shares` [workers], as nearly as can be.

    After a node that outweighs its worker's share, the rest is shared out anew.
    """
    total, stops, at = np.append(0.0, np.cumsum(costs)), [], 0
    for share, left in zip(shares[:-1], np.cumsum(shares[::-1])[:0:-1], strict=True):
        wanted = total[at] + (total[-1] - total[at]) * share / left
        stop = min(int(total.searchsorted(wanted)), len(costs))
        is_shorter_nearer = stop > at + 1 and wanted - total[stop - 1] < total[stop] - wanted
        stops.append(at := max(at, stop - is_shorter_nearer))
    return np.repeat(np.arange(len(shares), dtype=np.int16), np.diff([0, *stops, len(costs)]))
