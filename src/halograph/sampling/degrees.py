"""The whole graph's degrees, which GCN's normalisation needs in a batch too."""

import numpy as np

from halograph.kernels.jit import kernel
from halograph.store.format import Store

# The columns. The last three need edge weights. LAST_LOOP is NaN for a node without loops.
OTHERS, LOOPS, OTHERS_WEIGHT, LOOPS_WEIGHT, LAST_LOOP = range(5)


class Degrees:
    """Counted when a node is first asked for, so that no pass over all edges is needed."""

    def __init__(self, store: Store, weight: np.ndarray, split: np.ndarray) -> None:
        """`weight` and `split` are per edge, or empty. Edges of a positive `split` do not count."""
        self._arrays = (store.indptr, store.source, weight, split)
        dtype = np.promote_types(weight.dtype, np.float32)
        self._table = np.zeros((store.num_nodes, 5 if weight.size else 2), dtype)
        self._known = np.zeros(store.num_nodes, bool)

    def of(self, nodes: np.ndarray) -> np.ndarray:
        """[nodes, columns], for positions in the store."""
        new = np.unique(nodes[~self._known[nodes]])
        self._table[new] = _count(*self._arrays, new)[:, : self._table.shape[1]]
        self._known[new] = True
        return self._table.take(nodes, axis=0)


@kernel
def _count(
    indptr: np.ndarray, source: np.ndarray, weight: np.ndarray, split: np.ndarray, nodes: np.ndarray
) -> np.ndarray:
    out = np.zeros((len(nodes), 5))
    for at, node in enumerate(nodes):
        out[at, LAST_LOOP] = np.nan
        for edge in range(indptr[node], indptr[node + 1]):
            if split.size and split[edge] > 0:
                continue
            is_loop = source[edge] == node
            out[at, LOOPS if is_loop else OTHERS] += 1
            if weight.size:
                out[at, LOOPS_WEIGHT if is_loop else OTHERS_WEIGHT] += weight[edge]
                if is_loop:
                    out[at, LAST_LOOP] = weight[edge]
    return out
