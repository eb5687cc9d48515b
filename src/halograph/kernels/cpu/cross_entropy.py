"""Each pass over many rows reads them once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.kernels.cpu import simd
from halograph.kernels.cpu.launch import over_rows
from halograph.kernels.cpu.simd import exp, greatest, load, multiply, store, subtract, total
from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.jit import kernel
from halograph.runtime import buffers

_WIDEST = 256  # A row is one vector.


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    if (
        logits.nbytes >= buffers.LEAST_BYTES
        and logits.size(1) <= _WIDEST
        and logits.dtype == sum_dtype(logits.dtype)
        and 0 <= classes.min() <= classes.max() < logits.size(1)  # The kernels check no bounds.
    ):
        return _CrossEntropy.apply(logits.contiguous(), classes.contiguous())
    return NotImplemented


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        losses, of_rows = logits.new_empty(len(logits)), logits.new_empty(len(logits), 2)
        over_rows(_forward, logits, simd.lanes(logits.size(1)), logits, classes, of_rows, losses)
        ctx.save_for_backward(logits, classes, of_rows)
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, classes, of_rows = ctx.saved_tensors
        out, lanes = buffers.empty_like(logits), simd.lanes(logits.size(1))
        over_rows(_backward, logits, lanes, logits, classes, of_rows, grad.contiguous(), out)
        return out, None


@kernel
def _forward(
    first: int,
    stop: int,
    lanes: np.ndarray,
    logits: np.ndarray,
    classes: np.ndarray,
    of_rows: np.ndarray,
    losses: np.ndarray,
) -> None:
    for row in range(first, stop):
        own = load(logits, row, 0, lanes)
        top = greatest(own)
        weights = total(exp(subtract(own, top)))
        of_rows[row, 0], of_rows[row, 1] = top, weights
        losses[row] = top - logits[row, classes[row]] + np.log(weights)


@kernel
def _backward(
    first: int,
    stop: int,
    lanes: np.ndarray,
    logits: np.ndarray,
    classes: np.ndarray,
    of_rows: np.ndarray,
    grad: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(first, stop):
        weights = exp(subtract(load(logits, row, 0, lanes), of_rows[row, 0]))
        store(out, row, 0, multiply(weights, grad[row] / of_rows[row, 1]))
        out[row, classes[row]] -= grad[row]
