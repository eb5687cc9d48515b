"""Taking distinct rows of a matrix, with both passes written into pooled buffers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.cpu.jit import kernel
from halograph.kernels.first_order import first_order
from halograph.runtime import buffers, threads


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], for an int64 `index` without repeats."""
    return _Take.apply(x, index)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, x.shape
        out = buffers.empty((len(index), *x.shape[1:]), x.dtype, x.device)
        return torch.index_select(x, 0, index, out=out)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out = buffers.empty(ctx.shape, grad.dtype, grad.device).zero_()
        if not out.is_cpu or out.nbytes < buffers.LEAST_BYTES:
            return out.index_copy_(0, ctx.index, grad), None
        rows, target = (
            threads.as_array(t.view(len(t), out[0].numel())) for t in (grad.contiguous(), out)
        )
        threads.run_rows(_put, len(rows), rows.size, rows, ctx.index.numpy(), target)
        return out, None


@kernel
def _put(first: int, stop: int, rows: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    """The forward pass has checked `index`. torch's own copy goes number by number."""
    for row in range(first, stop):
        source, target = rows[row], out[index[row]]
        for column in range(len(source)):
            target[column] = source[column]
