"""The built-in models' norms, on plain local rows and with the statistics of all workers."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import BatchNorm, GraphNorm, PairNorm

from halograph.cluster import group
from halograph.kernels.csr import sum_dtype
from halograph.models.moments import needs_sums
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.batch_norm import batch_norm, count_rows
from halograph.sharded.reductions import all_reduce

_SAMPLED = (
    "This model normalises over a batch's nodes. Those depend on which seeds share a worker, so "
    "its results will depend on the number of workers. A layer norm over each node's row does not."
)


def make_norm(name: str, width: int) -> nn.Module:
    batch = partial(BatchNorm, allow_single_element=True)  # A last batch may have one seed.
    kinds = {"batch": batch, "layer": nn.LayerNorm, "graph": GraphNorm}
    return PairNorm() if name == "pair" else kinds.get(name, nn.Identity)(width)


def on_local_rows(norm: nn.Module, x: Tensor, adjacency: Adjacency) -> Tensor:
    """Collective: the norm of x [this worker's nodes, width]."""
    if not needs_sums(norm):
        return norm(x)
    if isinstance(adjacency, Hop):
        warnings.warn(_SAMPLED, stacklevel=1)
    if group.num_workers() == 1:
        return norm(x)
    count = count_rows(x)
    if isinstance(norm, BatchNorm):
        return _batch_norm(norm.module, x, count)

    def mean(rows: Tensor) -> Tensor:
        total = all_reduce(rows.sum(0, keepdim=True, dtype=sum_dtype(x.dtype)))
        return (total / max(count, 1)).to(x.dtype)

    if isinstance(norm, GraphNorm):
        centred = x - mean(x) * norm.mean_scale
        scale = norm.weight * (mean(centred.square()) + norm.eps).rsqrt()
        return torch.addcmul(norm.bias, centred, scale)
    assert isinstance(norm, PairNorm)
    centred = x - mean(x)
    return norm.scale * centred * (norm.eps + mean(centred.square().sum(-1, keepdim=True))).rsqrt()


def _batch_norm(own: nn.BatchNorm1d, x: Tensor, count: int) -> Tensor:
    state = own.running_mean, own.running_var, own.weight, own.bias
    if count <= 1:  # A last batch may have one seed.
        return F.batch_norm(x, *state, False, 0.0, own.eps)
    assert own.num_batches_tracked is not None
    assert own.momentum is not None
    own.num_batches_tracked.add_(1)
    return batch_norm(x, *state, True, own.momentum, own.eps, count=count)
