"""Features that are mostly zeros, such as bags of words, multiplied as a sparse matrix."""

import scipy.sparse
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.csr import Csr
from halograph.kernels.ops.dense import compute_dtype
from halograph.kernels.ops.product import Terms
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.device_plan import LocalPlan
from halograph.sharded.product import Product

_LEAST_WIDTH = 256
_ENTRY_COST = 10  # In entries of a dense product, on a CPU.


def as_sparse(adjacency: Adjacency, x: Tensor) -> Product | None:
    """Collective: the product with a shard's constant features x, if that and a sum over the
    edges cost less than one dense product."""
    is_plain = x.is_cpu and compute_dtype(x) == x.dtype and x.itemsize >= 4
    if isinstance(adjacency, Hop) or x.size(1) < _LEAST_WIDTH or not is_plain:
        return None

    def make() -> Product | None:
        own = [int(x.count_nonzero()) + adjacency.num_edges, x.numel()]
        entries, dense = group.all_gather(own).sum(1)
        if _ENTRY_COST * entries > dense:
            return None
        matrix = scipy.sparse.csr_array(x.numpy())
        csr = Csr(matrix.indptr, matrix.indices, x.size(1), x.device)
        return Product(LocalPlan(csr), Terms(torch.from_numpy(matrix.data)))

    return adjacency.cache.get("sparse features", [x], make)
