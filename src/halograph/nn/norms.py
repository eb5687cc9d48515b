"""Norms whose statistics cover the whole graph."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import BatchNorm, GraphNorm, LayerNorm, PairNorm

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.communicator import host_tensor
from halograph.kernels.csr import sum_dtype
from halograph.sharded.reductions import all_reduce


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` over the rows of all workers."""
    if not training or group.num_workers() == 1:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    x = input.to(sum_dtype(input.dtype)).movedim(1, -1)
    rows = x.flatten(0, -2)
    count = count_rows(rows)
    if count <= 1:
        raise HalographError(f"Batch norm needs more than one row to train on, but got {count}.")
    mean = all_reduce(rows.sum(0)) / count
    centred = x - mean
    variance = all_reduce(centred.square().flatten(0, -2).sum(0)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    out = centred * scale if bias is None else torch.addcmul(bias, centred, scale)
    return out.movedim(-1, 1).to(input.dtype)


def pyg_batch_norm(norm: BatchNorm, x: Tensor) -> Tensor:
    """PyG's `BatchNorm` would judge "a single element" by this worker's rows."""
    if norm.allow_single_element and norm.training and count_rows(x) <= 1:
        return type(norm).forward(norm, x)
    return norm.module(x)


def layer_norm(
    norm: LayerNorm, x: Tensor, batch: Tensor | None = None, batch_size: object = None
) -> Tensor:
    if norm.mode != "graph":
        return type(norm).forward(norm, x)
    mean = _graph_means(x, batch)
    centred = x - mean(x.mean(-1, keepdim=True))
    variance = mean(centred.square().mean(-1, keepdim=True))
    # PyG adds eps to the deviation of one graph, but to the variance of several.
    out = centred / (variance.sqrt() + norm.eps if batch is None else (variance + norm.eps).sqrt())
    return out if norm.weight is None else torch.addcmul(norm.bias, out, norm.weight)


def graph_norm(
    norm: GraphNorm, x: Tensor, batch: Tensor | None = None, batch_size: object = None
) -> Tensor:
    mean = _graph_means(x, batch)
    centred = x - mean(x) * norm.mean_scale
    return torch.addcmul(
        norm.bias, centred, norm.weight * (mean(centred.square()) + norm.eps).rsqrt()
    )


def pair_norm(
    norm: PairNorm, x: Tensor, batch: Tensor | None = None, batch_size: object = None
) -> Tensor:
    mean = _graph_means(x, batch)
    centred = x - mean(x)
    if norm.scale_individually:
        return norm.scale * centred / (norm.eps + centred.norm(2, -1, keepdim=True))
    return norm.scale * centred * (norm.eps + mean(centred.square().sum(-1, keepdim=True))).rsqrt()


def _graph_means(x: Tensor, batch: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Collective: a function from rows [nodes, width] to the mean over each node's graph."""
    if x.dim() != 2:
        raise HalographError(
            f"On shards, a norm over the graph takes x as [nodes, features], not {list(x.shape)}."
        )
    wide = sum_dtype(x.dtype)
    if batch is None:
        count = max(count_rows(x), 1)
        return lambda rows: (all_reduce(rows.sum(0, keepdim=True, dtype=wide)) / count).to(x.dtype)
    graphs = int(group.all_gather([int(batch.max()) + 1 if len(batch) else 0]).max())
    counts = group.all_reduce(batch.bincount(minlength=graphs)).clamp(min=1)[:, None]

    def mean(rows: Tensor) -> Tensor:
        sums = rows.new_zeros((graphs, rows.size(1)), dtype=wide).index_add(0, batch, rows.to(wide))
        return (all_reduce(sums) / counts).to(x.dtype)[batch]

    return mean


def count_rows(x: Tensor) -> int:
    """Collective: the rows of x on all workers."""
    return int(group.all_reduce(host_tensor([len(x)])))


NORMS: dict[type, Callable[..., Tensor]] = {
    BatchNorm: pyg_batch_norm,
    LayerNorm: layer_norm,
    GraphNorm: graph_norm,
    PairNorm: pair_norm,
}
