"""ReLU written into pooled buffers, and its backward pass: grad * scale where result > 0."""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.registry import Operation
from halograph.runtime import buffers


@Operation
def relu_backward(grad: Tensor, signs: Tensor, scale: float) -> Tensor:
    out = buffers.empty_like(grad)
    return torch.ops.aten.threshold_backward(grad, signs, 0, grad_input=out).mul_(scale)


@Operation
def signs_of(result: Tensor) -> Tensor:
    """What the backward pass needs of a contiguous result: on a CPU, one bit of each number."""
    return result


def relu(x: Tensor) -> Tensor:
    return _Relu.apply(x)


@relu_backward.example(lambda grad, signs, scale: (grad.device, grad.dtype, 33))  # Any width does.
def _example(sample: Sample) -> tuple[object, ...]:
    return sample.rows(70), sample.rows(70), 1.7


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = torch.clamp_min(x, 0, out=buffers.empty_like(x))
        ctx.save_for_backward(signs_of(result))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _ReluBackward.apply(grad, ctx.saved_tensors[0].detach())


class _ReluBackward(torch.autograd.Function):
    """ReLU's backward pass, which is its own: a plain MLP keeps its second derivatives."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, signs: Tensor) -> Tensor:
        ctx.save_for_backward(signs)
        return relu_backward(grad.contiguous(), signs, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ReluBackward.apply(grad, ctx.saved_tensors[0]), None
