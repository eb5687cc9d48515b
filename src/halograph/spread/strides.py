"""How the whole tensor would lie in memory, which decides what is a view and what a copy.

The local tensor's strides tell. But torch neglects the stride of a single row, and all strides
of none, so a worker with under two rows has to look after them itself.
"""

import torch
from torch import Tensor

from halograph.spread.tensor import Spread


def outline(x: Spread) -> Tensor:
    """A tensor without numbers that has the whole one's shape and strides."""
    strides, count, total = list(x.local.stride()), max(x.rows.count, 1), max(x.rows.total, 1)
    step = strides[x.axis]
    for dim, (size, stride) in enumerate(zip(x.whole_shape, strides, strict=True)):
        spans_rows = stride > step or (stride == step and (size > 1 or dim < x.axis))
        if step and dim != x.axis and spans_rows:
            strides[dim] = stride * total // count
    return torch.empty_strided(x.whole_shape, strides, dtype=x.local.dtype, device="meta")


def with_outline(x: Spread, whole: Tensor) -> Spread:
    """x, which has under two rows here, with the strides of `whole` where its own are free."""
    strides, step = list(x.local.stride()), whole.stride(x.axis)
    if not x.rows.count:
        total = max(x.rows.total, 1)
        strides = [s // total if s >= step * total > 0 else s for s in whole.stride()]
    strides[x.axis] = step
    if tuple(strides) == x.local.stride():
        return x
    return x.like(x.local.as_strided(x.local.shape, strides))


def contiguous(local: Tensor, axis: int) -> Tensor:
    """As `local.contiguous()`, but the whole is so too if it has under two rows along `axis`."""
    if local.size(axis) > 1:
        return local.contiguous()
    return local.clone(memory_format=torch.contiguous_format)
