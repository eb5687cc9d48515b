"""Placing whole blocks, by partitioning the graph of blocks with their costs, as ParGNN does."""

from importlib.util import find_spec

import numpy as np
import scipy.sparse

from halograph.kernels.cpu.jit import kernel
from halograph.partition.plan import Pattern

_LEAST_BLOCKS = 4  # For each worker. With fewer, whole ones cannot come out even.
_MOST_BLOCKS = 4096  # Beyond that, neighbouring ones are taken together.
_WEIGHTS = 2**24  # In all, so that no sum overflows METIS's integers.


def partition_blocks(
    graph: Pattern, block_ptr: np.ndarray, costs: np.ndarray, shares: np.ndarray
) -> np.ndarray | None:
    """[nodes]: owners with about `shares` [workers] of the nodes' `costs`, and few cut edges."""
    step = -(-(len(block_ptr) - 1) // _MOST_BLOCKS)
    bounds = np.append(block_ptr[:-1:step], block_ptr[-1])
    blocks = len(bounds) - 1
    if blocks < _LEAST_BLOCKS * len(shares) or not find_spec("pymetis"):
        return None
    weights = np.add.reduceat(costs, bounds[:-1])
    if weights.max() / weights.sum() > shares.min() / shares.sum():
        return None  # METIS would leave workers empty, and complain on the standard output.
    import pymetis

    block = np.repeat(np.arange(blocks, dtype=np.int16), np.diff(bounds))
    edges = np.zeros((blocks, blocks), np.int64)
    _count_edges(*graph.read_only(), block, edges)
    np.fill_diagonal(edges, 0)
    joined, index = scipy.sparse.csr_array(edges + edges.T), pymetis.zero_copy_dtype()
    if not joined.nnz:
        return None

    def whole(weights: np.ndarray) -> np.ndarray:
        return np.ceil(weights * (_WEIGHTS / weights.sum())).astype(index)

    _, owner = pymetis.part_graph(
        len(shares),
        pymetis.CSRAdjacency(joined.indptr.astype(index), joined.indices.astype(index)),
        vweights=whole(weights),
        eweights=whole(joined.data),
        tpwgts=(shares / shares.sum()).tolist(),
        recursive=True,
        options=pymetis.Options(seed=1),
    )
    return np.asarray(owner, np.int16)[block]


@kernel
def _count_edges(
    indptr: np.ndarray, sources: np.ndarray, block: np.ndarray, edges: np.ndarray
) -> None:
    for node in range(len(block)):
        row = edges[block[node]]
        for edge in range(indptr[node], indptr[node + 1]):
            row[np.uint64(block[np.uint64(sources[np.uint64(edge)])])] += 1
