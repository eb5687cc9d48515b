"""Drawing from a typed store, in which a node's edges of one set are a run, in order of time.

Nothing here takes time in proportion to a run's length, or depends on where the run lies.
"""

import numpy as np
from numba import njit

from halograph.kernels.draws.hashing import below, half_bits, mix, permuted
from halograph.kernels.jit import kernel

SHORT = 256  # On fewer things than this, a Feistel network of few rounds has a measurable bias.

# Which edges of the very time of its seed a run shows: none, those from earlier nodes, or all.
NO_TIES, EARLIER_SOURCES, ALL_TIES = range(3)


@kernel
def find_runs(
    indptr: np.ndarray, edge_type: np.ndarray, nodes: np.ndarray, sets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first edge and the length of each run.

    Both are [nodes, slots], as is `sets`: all sets of edges into each node, ascending, and then -1.
    """
    starts, counts = np.zeros(sets.shape, np.int64), np.zeros(sets.shape, np.int64)
    for i in range(len(nodes)):
        start, last = np.int64(indptr[nodes[i]]), np.int64(indptr[nodes[i] + 1])
        for slot in range(sets.shape[1]):
            if start == last or sets[i, slot] < 0:
                break
            stop = _first_above(edge_type, start, last, sets[i, slot])
            starts[i, slot], counts[i, slot] = start, stop - start
            start = stop
    return starts, counts


@kernel
def keep_past(
    time: np.ndarray,
    source: np.ndarray,
    node_time: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    seed_time: np.ndarray,
    ties: np.ndarray,
) -> None:
    """Shorten the `counts` to the edges before each node's `seed_time`, and the runs' `ties`.

    Edges of one time are in the order of their sources' times.
    """
    for i in range(len(starts)):
        for slot in range(starts.shape[1]):
            start, stop, tie = starts[i, slot], starts[i, slot] + counts[i, slot], ties[i, slot]
            seen = _first_above(time, start, stop, seed_time[i] - (tie != ALL_TIES))
            if tie == EARLIER_SOURCES:
                stop = _first_above(time, seen, stop, seed_time[i])
                while seen < stop:
                    middle = (seen + stop) >> 1
                    node = min(max(source[middle], 0), len(node_time) - 1)  # As yet unchecked.
                    if node_time[node] < seed_time[i]:
                        seen = middle + 1
                    else:
                        stop = middle
            counts[i, slot] = seen - start


@njit(inline="always")
def _first_above(ascending: np.ndarray, first: int, stop: int, value: int) -> int:
    while first < stop:
        middle = (first + stop) >> 1
        if ascending[middle] <= value:
            first = middle + 1
        else:
            stop = middle
    return first


@kernel
def draw_ranks(
    counts: np.ndarray, taken: np.ndarray, ids: np.ndarray, key: int, latest: bool
) -> np.ndarray:
    """[taken.sum()]: for each run in turn, `taken` distinct numbers below its count.

    They are the last ones, or else the first items of a permutation that depends on `key` and the
    run's id. So a card can make each draw by itself.
    """
    ranks, filled = np.empty(taken.sum(), np.int64), 0
    deck = np.empty(SHORT, np.int64)
    for run in range(len(counts)):
        count, out = counts[run], ranks[filled : filled + taken[run]]
        if latest or len(out) == count:
            for k in range(len(out)):
                out[k] = count - len(out) + k
        elif count <= SHORT:  # Fisher and Yates's shuffle.
            own_key = mix(key, ids[run])
            for k in range(count):
                deck[k] = k
            for k in range(len(out)):
                pick = k + below(mix(own_key, k), count - k)
                out[k] = deck[pick]
                deck[pick] = deck[k]
        else:
            own_key, half = mix(key, ids[run]), half_bits(count)
            for k in range(len(out)):
                out[k] = permuted(k, count, half, own_key)
        filled += len(out)
    return ranks


@kernel
def number_by_appearance(known: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `draw.number_sources`, but new nodes are in the order in which they first appear."""
    size = 2
    while size < 2 * (len(known) + len(sources)):
        size *= 2
    table, places = np.full(size, -1, np.int32), np.empty(len(sources), np.int32)
    nodes, count = np.empty(len(known) + len(sources), np.int64), len(known)
    nodes[:count] = known
    for at in range(count - 1, -1, -1):
        table[_bucket(table, nodes, known[at])] = at
    for at in range(len(sources)):
        bucket = _bucket(table, nodes, sources[at])
        if table[bucket] < 0:
            table[bucket], nodes[count] = count, sources[at]
            count += 1
        places[at] = table[bucket]
    return places, nodes[:count]


@njit(inline="always")
def _bucket(table: np.ndarray, nodes: np.ndarray, node: int) -> int:
    """The one that holds the node's place, or else the free one that will."""
    bucket = np.int64(mix(0, node) >> np.uint64(1)) & (len(table) - 1)
    while table[bucket] >= 0 and nodes[table[bucket]] != node:
        bucket = (bucket + 1) & (len(table) - 1)
    return int(bucket)


@kernel
def find_loops(indptr: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The edges that are loops, ascending."""
    loops = []
    for node in range(len(indptr) - 1):
        for edge in range(indptr[node], indptr[node + 1]):
            if source[edge] == node:
                loops.append(np.int64(edge))
    return np.array(loops, np.int64)
