"""ELU and keyed dropout in one pass, whose backward pass needs only the result."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels import choice
from halograph.kernels.cpu.jit import kernel
from halograph.kernels.cpu.simd import prefetch_row
from halograph.kernels.cpu.simd_heads import exp
from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.dropout import dropout, is_kept, keep_scale, threshold
from halograph.runtime import buffers, threads


def elu_dropout_(x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
    """`dropout(F.elu(x))`. It overwrites x, and on a CPU makes no other tensor."""
    assert ids.shape == x.shape[:1]
    if not choice.on_numba(x.device) or x.dtype != sum_dtype(x.dtype):
        return dropout(F.elu(x, inplace=True), ids, key, p)
    return _EluDropout.apply(x.contiguous(), ids, key, p)


class _EluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, key: int, p: float) -> Tensor:
        array = threads.as_array(x)
        ctx.mask = (ids.numpy(), key, threshold(p), array.dtype.type(keep_scale(p)))
        threads.run_rows(_forward, len(x), x.numel(), array, *ctx.mask)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        out = buffers.empty_like(grad)
        arrays = map(threads.as_array, (grad.contiguous(), *ctx.saved_tensors, out))
        threads.run_rows(_backward, len(out), out.numel(), *arrays, *ctx.mask)
        return out, None, None, None


@kernel
def _forward(
    first: int, stop: int, x: np.ndarray, ids: np.ndarray, key: int, least: int, scale: float
) -> None:
    for row in range(first, stop):
        at, id = np.uint64(row), ids[row]
        prefetch_row(x, row + 16)
        for column in range(x.shape[1]):
            value = x[at, column]
            value = value if value > 0 else exp(value) - np.float32(1)
            x[at, column] = value * scale if is_kept(id, column, key, least) else np.float32(0)


@kernel
def _backward(
    first: int,
    stop: int,
    grad: np.ndarray,
    result: np.ndarray,
    out: np.ndarray,
    ids: np.ndarray,
    key: int,
    least: int,
    scale: float,
) -> None:
    for row in range(first, stop):
        at, id = np.uint64(row), ids[row]
        prefetch_row(grad, row + 16)
        prefetch_row(result, row + 16)
        prefetch_row(out, row + 16)
        for column in range(out.shape[1]):
            value = result[at, column]
            passed = grad[at, column] * (scale if value > 0 else value + scale)
            out[at, column] = passed if is_kept(id, column, key, least) else np.float32(0)
