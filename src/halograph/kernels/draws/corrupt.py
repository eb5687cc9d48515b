"""Replacing the ends of edges, until no edge joins them."""

import numpy as np
from numba import njit

from halograph.kernels.draws.hashing import below, mix
from halograph.kernels.jit import kernel

REVERSED = 8  # With `either_end`, one negative in so many is first tried as the edge's reverse.
TRIES = 16  # To find two nodes that no edge joins.


@kernel
def corrupt(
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
    either_end: bool,
    both_ends: bool,
    order: int,
) -> np.ndarray:
    """[2, n, count] ids. The arguments are those of `splits.negatives.Negatives.draw`."""
    out = np.empty((2, len(counters), count), np.int64)
    for at in range(len(counters)):
        for k in range(count):
            own_key = mix(mix(key, counters[at]), k)
            replaced = below(own_key, 2) if either_end else 1
            # In a bipartite graph, no other negative would ever lead back.
            is_reversed = either_end and below(mix(own_key, 2 * TRIES), REVERSED) == 0
            for attempt in range(TRIES):
                for end in range(2):
                    node = pairs[end, at]
                    first = ranges[group[node], 2 * attempt // TRIES, 0]
                    size = ranges[group[node], 2 * attempt // TRIES, 1] - first
                    if is_reversed and attempt == 0:
                        node = pairs[1 - end, at]
                    elif size and (end == replaced or both_ends):
                        node = members[first + below(mix(own_key, 2 * attempt + end), size)]
                    out[end, at, k] = node
                a, b = position[out[0, at, k]], position[out[1, at, k]]
                if not (
                    a == b
                    or order * (out[1, at, k] - out[0, at, k]) < 0
                    or _leads(indptr, source, codes, a, b)
                    or (not either_end and _leads(indptr, source, codes, b, a))
                ):
                    break
    return out


@njit
def _leads(indptr: np.ndarray, source: np.ndarray, codes: np.ndarray, a: int, b: int) -> bool:
    """Whether an edge that is not held out leads from a to b. A pair is held out whole."""
    first = indptr[b] + np.searchsorted(source[indptr[b] : indptr[b + 1]], a)
    is_edge = first < indptr[b + 1] and source[first] == a
    return is_edge and not (codes.size > 0 and codes[first] > 0)
