"""A norm over all nodes, for a layer that sees only a chunk of them at a time.

Each of these norms needs only each column's sum and sum of squares. So the layer runs once to add
those up, and once more to apply them.
"""

import torch
from torch import Tensor, nn
from torch_geometric.nn import BatchNorm, GraphNorm, PairNorm

from halograph.kernels.csr import sum_dtype


def needs_sums(norm: nn.Module) -> bool:
    return norm.training if isinstance(norm, BatchNorm) else isinstance(norm, GraphNorm | PairNorm)


def sums_of(x: Tensor) -> Tensor:
    """[2, width], in 64 bits, since the variance is a difference of the two."""
    x = x.double()
    return torch.stack([x.sum(0), x.square().sum(0)])


def normalized(norm: nn.Module, sums: Tensor, count: int, x: Tensor) -> Tensor:
    """norm(all rows) at the rows x, from the `sums_of` all `count` rows."""
    mean, variance = _moments(sums, count)
    if isinstance(norm, PairNorm):
        scale, bias = norm.scale * (variance.sum() + norm.eps).rsqrt(), None
    elif isinstance(norm, GraphNorm):
        variance = variance + (mean * (1 - norm.mean_scale)).square()
        mean = mean * norm.mean_scale
        scale, bias = norm.weight * (variance + norm.eps).rsqrt(), norm.bias
    else:
        assert isinstance(norm, BatchNorm)
        scale, bias = norm.module.weight * (variance + norm.module.eps).rsqrt(), norm.module.bias
    wide = sum_dtype(x.dtype)
    out = (x - mean.to(wide)) * scale.to(wide)
    return (out if bias is None else out + bias).to(x.dtype)


def keep_statistics(norm: nn.Module, sums: Tensor, count: int) -> None:
    """What a batch norm remembers of one pass."""
    if isinstance(norm, BatchNorm):
        (mean, variance), own = _moments(sums, count), norm.module
        own.running_mean.lerp_(mean.to(own.running_mean), own.momentum)
        own.running_var.lerp_((variance * count / (count - 1)).to(own.running_var), own.momentum)
        own.num_batches_tracked += 1


def _moments(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    mean, squares = sums / count
    return mean, (squares - mean.square()).clamp(min=0)
