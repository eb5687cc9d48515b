"""Which worker owns which nodes."""

import numpy as np

# In a typical model, a node's dense arithmetic takes as long as this many of its edges.
NODE_COST = 32


def even_runs(indptr: np.ndarray, num_workers: int) -> np.ndarray:
    """[nodes]: each node's owner, as contiguous runs of about equal estimated cost.

    Neighbouring blocks are close in the graph, so runs in block order cut few edges.
    """
    cost = np.diff(indptr) + NODE_COST
    middles = np.cumsum(cost) - cost / 2
    return (middles * num_workers // max(cost.sum(), 1)).astype(np.int16)
