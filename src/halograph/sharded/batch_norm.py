"""Batch norm with the statistics of all workers' rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    *,
    count: int | None = None,
) -> Tensor:
    """`F.batch_norm` over the rows of all workers, which have `count` numbers for each channel."""
    if not training or group.num_workers() == 1:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    x = input.to(sum_dtype(input.dtype)).movedim(1, -1)
    rows = x.flatten(0, -2)
    count = count_rows(rows) if count is None else count
    if count <= 1:
        raise HalographError(f"Batch norm needs more than one row to train on, but got {count}.")
    mean = all_reduce(rows.sum(0)).to(x.device) / count
    centred = x - mean
    variance = all_reduce(centred.square().flatten(0, -2).sum(0)).to(x.device) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    out = centred * scale if bias is None else torch.addcmul(bias, centred, scale)
    return out.movedim(-1, 1).to(input.dtype)


def count_rows(x: Tensor) -> int:
    """Collective: the rows of x on all workers."""
    return int(group.all_reduce(host_tensor([len(x)])))
