"""Drawing each node's neighbours, and numbering the nodes that they reach.

Nodes and edges are positions in the store. The kernels are serial, and loaders run them in
threads of their own.
"""

import heapq

import numpy as np
from numba import njit

from halograph.kernels.draws.hashing import below, fraction, mix
from halograph.kernels.jit import kernel

FEW = 32  # Up to this many draws, searching the earlier ones beats walking all edges.
_TABLE_PER_SOURCE = 40  # With more nodes than this for each, sorting beats a table of all nodes.


@kernel
def draw_edges(
    starts: np.ndarray,
    stops: np.ndarray,
    ids: np.ndarray,
    fanout: int,
    key: int,
    weight: np.ndarray,
    split: np.ndarray,
    barred: np.ndarray,
    edges: np.ndarray,
    chances: np.ndarray,
) -> np.ndarray:
    """Fill `edges` with up to `fanout` distinct ones for each node, and return their bounds.

    Node i has the edges `starts[i]` to `stops[i]`, and its draws depend on `key` and `ids[i]`
    alone. None is drawn that has a positive `split`, no positive `weight`, or is in the sorted
    `barred`. Each of those three may be empty. With weights, `chances` gets each edge's chance
    of being drawn, given the other draws; it starts as ones.
    """
    bounds, filled = np.zeros(len(starts) + 1, np.int64), 0
    filters = weight.size > 0 or split.size > 0 or barred.size > 0
    eligible = np.empty((stops - starts).max() if filters and len(starts) else 0, np.int64)
    for i in range(len(starts)):
        start, count, own_key = starts[i], stops[i] - starts[i], mix(key, ids[i])
        if filters:
            count = _list_eligible(start, stops[i], weight, split, barred, eligible)
        drawn = edges[filled : filled + min(count, fanout)]
        if count <= fanout:
            for k in range(count):
                drawn[k] = k
        elif weight.size:
            _by_weight(own_key, weight, eligible[:count], drawn, chances[filled:])
        else:
            _uniformly(own_key, count, drawn)
        for k in range(len(drawn)):
            drawn[k] = eligible[drawn[k]] if filters else start + drawn[k]
        filled += len(drawn)
        bounds[i + 1] = filled
    return bounds


@njit(inline="always")
def _list_eligible(
    start: int,
    stop: int,
    weight: np.ndarray,
    split: np.ndarray,
    barred: np.ndarray,
    out: np.ndarray,
) -> int:
    count, coming = 0, np.searchsorted(barred, start)
    for edge in range(start, stop):
        if coming < len(barred) and barred[coming] == edge:
            coming += 1
        elif not ((split.size and split[edge] > 0) or (weight.size and weight[edge] <= 0)):
            out[count] = edge
            count += 1
    return count


@njit(inline="always")
def _uniformly(key: int, count: int, out: np.ndarray) -> None:
    if len(out) <= FEW:  # Floyd's algorithm.
        for k in range(len(out)):
            top = count - len(out) + k
            pick = below(mix(key, k), top + 1)
            for earlier in range(k):
                if out[earlier] == pick:
                    pick = top
            out[k] = pick
        return
    taken = 0
    for item in range(count):
        if below(mix(key, item), count - item) < len(out) - taken:
            out[taken] = item
            taken += 1


@njit
def _by_weight(
    key: int, weight: np.ndarray, edges: np.ndarray, out: np.ndarray, chances: np.ndarray
) -> None:
    """As by drawing one at a time: the first arrivals of clocks whose rates are the weights."""
    best = [(-np.inf, -1)] * (len(out) + 1)  # A heap of minus the arrival time, and the item.
    for item in range(len(edges)):
        entry = (np.log(fraction(mix(key, item))) / weight[edges[item]], item)
        if entry > best[0]:
            heapq.heapreplace(best, entry)
    for k in range(len(out)):
        out[k] = best[k + 1][1]
        chances[k] = -np.expm1(best[0][0] * weight[edges[out[k]]])  # To beat the first loser.


def number_sources(
    known: np.ndarray, sources: np.ndarray, num_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each source's place among the nodes, and those nodes: the `known` ones, and then the new.

    Of a known node's repeats, the first counts. New nodes are ascending, so that all that is read
    for them lies in order.
    """
    if num_nodes <= _TABLE_PER_SOURCE * len(sources):
        return _number_by_table(known, sources, num_nodes)
    distinct, first, inverse = np.unique(np.append(known, sources), True, True)
    is_new = first >= len(known)
    first[is_new] = len(known) + np.arange(is_new.sum())
    return first[inverse[len(known) :]].astype(np.int32), np.append(known, distinct[is_new])


@kernel
def _number_by_table(
    known: np.ndarray, sources: np.ndarray, num_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    table, count = np.zeros(num_nodes, np.int32), len(known)
    for source in sources:
        table[np.uint64(source)] = -1
    nodes = np.empty(count + min(len(sources), num_nodes) + 1, np.int64)
    for at in range(count - 1, -1, -1):
        table[known[at]], nodes[at] = at, known[at]
    for node in range(num_nodes):  # Without a branch, which would be a coin toss.
        nodes[np.uint64(count)] = node
        count += table[node] < 0
    for at in range(len(known), count):
        table[np.uint64(nodes[at])] = at
    places = np.empty(len(sources), np.int32)
    for at in range(len(sources)):
        places[at] = table[np.uint64(sources[at])]
    return places, nodes[:count]
