from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.first_order import first_order
from halograph.kernels.gpu.launch import load_rows, over_rows, own_rows, store_rows

_DEPTH = 1  # A batch has few rows to share out.


def sampled_softmax(true: Tensor, others: Tensor, ids: Tensor) -> Tensor:
    return _Softmax.apply(true.contiguous(), others.contiguous(), ids.contiguous())


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, true: Tensor, others: Tensor, ids: Tensor) -> Tensor:
        losses, of_true, of_others = map(torch.empty_like, (true, true, others))
        over_rows(_softmax, others, true, ids, losses, of_true, of_others, depth=_DEPTH)
        ctx.save_for_backward(of_true, of_others)
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        of_true, of_others = ctx.saved_tensors
        return of_true * grad, of_others.mul_(grad[:, None]), None


@triton.jit
def _rivals(
    others: tl.tensor,
    negatives: tl.tensor,
    answer: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The scores of this tile, and minus infinity where it has no rival."""
    is_rival = (tile < WIDTH) & (tl.load(negatives + tile, mask=tile < WIDTH, other=0) != answer)
    return tl.where(is_rival, load_rows(others, row, real, tile, WIDTH), float("-inf"))


@triton.jit(do_not_specialize=["count"])
def _softmax(
    count: tl.tensor,
    others: tl.tensor,
    true: tl.tensor,
    ids: tl.tensor,
    losses: tl.tensor,
    of_true: tl.tensor,
    of_others: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The losses, and their gradients."""
    row, real = own_rows(count, ROWS)
    answer = tl.load(ids + (row + count // 2) % count, mask=real, other=0)
    own = tl.load(true + row, mask=real, other=0)
    top, rivals = own, tl.zeros_like(own)
    for first in range(0, WIDTH, COLUMNS):
        tile = first + tl.arange(0, COLUMNS)[None, :]
        scores = _rivals(others, ids + count, answer, row, real, tile, WIDTH)
        before, top = top, tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
        rivals *= tl.exp(before - top)
        rivals += tl.sum(tl.exp(scores - top), axis=1, keep_dims=True)
    total = rivals + tl.exp(own - top)
    tl.store(losses + row, tl.log(total) + (top - own), mask=real)
    tl.store(of_true + row, -rivals / total, mask=real)
    for first in range(0, WIDTH, COLUMNS):
        tile = first + tl.arange(0, COLUMNS)[None, :]
        scores = _rivals(others, ids + count, answer, row, real, tile, WIDTH)
        store_rows(of_others, row, real, tile, tl.exp(scores - top) / total, WIDTH)
