"""How the whole tensor would lie in memory, which decides what is a view and what a copy."""

import torch
from torch import Tensor

from halograph.spread.tensor import Spread


def outline(x: Spread) -> Tensor:
    """A tensor without numbers that has the whole one's shape and strides.

    A worker with under two rows cannot ask its local tensor, which torch calls contiguous in
    almost any order.
    """
    strides, count, total = list(x.local.stride()), max(x.rows.count, 1), max(x.rows.total, 1)
    step = strides[x.axis]
    for dim, (size, stride) in enumerate(zip(x.whole_shape, strides, strict=True)):
        spans_rows = stride > step or (stride == step and (size > 1 or dim < x.axis))
        if step and dim != x.axis and spans_rows:
            strides[dim] = stride * total // count
    return torch.empty_strided(x.whole_shape, strides, dtype=x.local.dtype, device="meta")
