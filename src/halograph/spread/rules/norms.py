"""Norms whose statistics cover the rows."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.sharded.batch_norm import batch_norm
from halograph.spread.operands import shared
from halograph.spread.tensor import Function, Spread, rule


@rule(F.batch_norm)
def of_batch(
    func: Function,
    x: Spread,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """x is [batch, channels, ...]."""
    if not isinstance(x, Spread) or x.dim() < 2 or x.axis == 1 or not x.is_floating_point():
        return NotImplemented
    of_channels = [each for each in (running_mean, running_var, weight, bias) if each is not None]
    if any(isinstance(each, Spread) or each.shape != x.shape[1:2] for each in of_channels):
        return NotImplemented
    if any(each.dtype not in (x.dtype, sum_dtype(x.dtype)) for each in of_channels):
        return NotImplemented
    count = x.numel() // max(x.size(1), 1)
    if (training and count <= 1) or (running_mean is None) != (running_var is None):
        return NotImplemented
    options = (shared(weight), shared(bias), training, momentum, eps)
    return x.like(batch_norm(x.local, running_mean, running_var, *options, count=count))


@rule(F.instance_norm)
def of_instance(func: Function, x: Spread, *, use_input_stats: bool = True, **options: Any) -> Any:
    """x is [1, channels, ...], as PyG makes it of one graph. So the instance is the whole batch."""
    if x.dim() < 3 or len(x) != 1:
        return NotImplemented
    # torch works on a contiguous copy too, so x may change before the backward pass.
    result = of_batch(func, cast(Spread, x.contiguous()), training=use_input_stats, **options)
    return result if result is NotImplemented else result.contiguous()
