"""Drawing each node's neighbours, and numbering the nodes that they reach.

Nodes and edges are positions in the store. The kernels are serial, and loaders run them in
threads of their own.
"""

import heapq

import numpy as np
from numba import njit

from halograph.kernels.hashing import below, fraction, mix
from halograph.kernels.jit import kernel

_FEW = 32  # Up to this many draws, searching the earlier ones beats walking all edges.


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
) -> np.ndarray:
    """Fill `edges` with up to `fanout` distinct ones for each node, and return their bounds.

    Node i has the edges `starts[i]` to `stops[i]`, and its draws depend on `key` and `ids[i]`
    alone. None is drawn that has a positive `split`, no positive `weight`, or is in the sorted
    `barred`. Each of those three may be empty.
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
            _by_weight(own_key, weight, eligible[:count], drawn)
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
    if len(out) <= _FEW:  # Floyd's algorithm.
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
def _by_weight(key: int, weight: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """As by drawing one at a time: the first arrivals of clocks whose rates are the weights."""
    if len(out) == 0:
        return
    best = [(-np.inf, -1)] * len(out)  # A heap of minus the arrival time, and the item.
    for item in range(len(edges)):
        entry = (np.log(fraction(mix(key, item))) / weight[edges[item]], item)
        if entry > best[0]:
            heapq.heapreplace(best, entry)
    for k in range(len(out)):
        out[k] = best[k][1]


@kernel
def number_sources(
    nodes: np.ndarray, known: int, sources: np.ndarray, num_nodes: int
) -> tuple[np.ndarray, int]:
    """Each source's place in `nodes`, and how many those are once the new ones are appended.

    `nodes[:known]` may hold repeats, of which the first counts.
    """
    bits = 4
    while 1 << bits < min(2 * len(nodes), num_nodes):
        bits += 1
    table, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    direct = 1 << bits >= num_nodes  # Every node has its own slot.
    places, count = np.empty(len(sources), np.int32), known
    for at in range(-known, len(sources)):
        node = nodes[at + known] if at < 0 else np.int64(sources[at])
        slot = node if direct else np.int64(mix(0, node) & np.uint64(mask))
        while not direct and table[slot] >= 0 and nodes[table[slot]] != node:
            slot = (slot + 1) & mask
        if table[slot] < 0:
            table[slot] = at + known if at < 0 else count
            if at >= 0:
                nodes[count] = node
                count += 1
        if at >= 0:
            places[at] = table[slot]
    return places, count
