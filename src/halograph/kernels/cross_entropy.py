"""Cross-entropy per row, with both passes written into pooled buffers."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels import buffers
from halograph.kernels.first_order import first_order


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """`F.cross_entropy(logits, classes, reduction="none")`, for [rows, width] and [rows]."""
    return _CrossEntropy.apply(logits, classes[:, None])


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        logs = torch._log_softmax(logits, 1, False, out=buffers.empty_like(logits))
        ctx.save_for_backward(logs, classes)
        return -logs.gather(1, classes)[:, 0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logs, classes = ctx.saved_tensors
        out = torch.exp(logs, out=buffers.empty_like(logs)).mul_(grad[:, None])
        return out.scatter_add_(1, classes, -grad[:, None]), None
