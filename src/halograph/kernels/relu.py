"""ReLU on the CPU, written into pooled buffers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halograph.kernels import buffers, threads
from halograph.kernels.csr import sum_dtype
from halograph.kernels.jit import kernel


def relu(x: Tensor) -> Tensor:
    return _Relu.apply(x)


def pass_where_positive(grad: Tensor, result: Tensor, scale: float) -> Tensor:
    """ReLU's backward pass, times `scale`."""
    out = buffers.empty_like(grad)
    if not grad.is_cpu or grad.dtype != sum_dtype(grad.dtype):
        return torch.ops.aten.threshold_backward(grad, result, 0, grad_input=out).mul_(scale)
    arrays = [threads.as_array(tensor).reshape(-1) for tensor in (grad.contiguous(), result, out)]
    threads.run_rows(_pass_on_cpu, out.numel(), out.numel(), *arrays, arrays[0].dtype.type(scale))
    return out


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.clamp_min(x, 0, out=buffers.empty_like(x))
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return pass_where_positive(grad, ctx.saved_tensors[0], 1.0)


@kernel
def _pass_on_cpu(
    first: int, stop: int, grad: np.ndarray, result: np.ndarray, out: np.ndarray, scale: float
) -> None:
    for i in range(np.uint64(first), np.uint64(stop)):
        passed = grad[i] * scale
        out[i] = np.float32(0) if result[i] <= 0 else passed
