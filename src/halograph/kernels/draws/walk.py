"""Random walks, and the pairs of nodes that skip-gram learns from them.

A walk steps from a node to one of the sources of its edges. Nodes are positions in the store.
"""

import numpy as np
from numba import njit

from halograph.kernels.draws.hashing import below, fraction, mix
from halograph.kernels.jit import kernel

BY_DEGREE = 0.75  # The share of negatives that is drawn by degree. The others are uniform.


@kernel
def walk(
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    length: int,
    p: float,
    q: float,
    key: int,
) -> np.ndarray:
    """[starts, length], with -1 after a dead end. `weight` is per edge, or empty.

    node2vec's bias is met by rejection: back to the last node by 1/p, to one of its neighbours by
    1, and further away by 1/q.
    """
    walks, most = np.full((len(starts), length), -1), max(1 / p, 1.0, 1 / q)
    for at, start in enumerate(starts):
        own_key, draws, step = mix(key, start), 0, 1
        walks[at, 0] = start
        while step < length:
            node = walks[at, step - 1]
            edge = _pick(weight, indptr[node], indptr[node + 1], mix(own_key, draws))
            if edge < 0:
                break
            chance = most
            if step > 1 and not p == q == 1:
                last = walks[at, step - 2]
                near = source[indptr[last] : indptr[last + 1]]
                place = np.searchsorted(near, source[edge])
                is_near = place < len(near) and near[place] == source[edge]
                chance = 1 / p if source[edge] == last else 1.0 if is_near else 1 / q
            if fraction(mix(own_key, draws + 1)) * most < chance:
                walks[at, step] = source[edge]
                step += 1
            draws += 2
    return walks


@njit
def _pick(weight: np.ndarray, first: int, stop: int, bits: int) -> int:
    if weight.size == 0:
        return first + below(bits, stop - first) if stop > first else -1
    total, chosen = 0.0, -1
    for edge in range(first, stop):
        total += weight[edge]
    left = fraction(bits) * total
    for edge in range(first, stop):
        if weight[edge] > 0 and left > 0:
            chosen, left = edge, left - weight[edge]
    return chosen


@kernel
def pairs_of(
    walks: np.ndarray, source: np.ndarray, num_nodes: int, window: int, negatives: int, key: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centres, their other nodes, and weights: 1 for a node in the window, which has a random
    size. A centre's contexts share their negatives, which weigh -`negatives` for each context in
    all. With fewer draws than contexts, their noise would drown the signal of a dense graph."""
    most = walks.size * (4 * min(window, walks.shape[1]) + negatives)
    centres, others = np.empty(most, np.int64), np.empty(most, np.int64)
    weights, count = np.ones(most, np.float32), 0
    for nodes in walks:
        own_key, length = mix(key, nodes[0]), (nodes >= 0).sum()
        for at in range(length if length > 1 else 0):
            token_key, first = mix(own_key, at), count
            reach = 1 + below(mix(token_key, 0), window)
            for near in range(max(0, at - reach), min(length, at + reach + 1)):
                if near != at:
                    others[count] = nodes[near]
                    count += 1
            contexts = count - first
            draws = max(negatives, contexts)
            for k in range(draws):
                bits = mix(token_key, 2 * k + 1)
                if fraction(mix(token_key, 2 * k + 2)) < BY_DEGREE:
                    others[count] = source[below(bits, len(source))]
                else:
                    others[count] = below(bits, num_nodes)
                weights[count] = -contexts * negatives / draws
                count += 1
            centres[first:count] = nodes[at]
    return centres[:count], others[:count], weights[:count]
