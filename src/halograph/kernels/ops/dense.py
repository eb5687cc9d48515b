"""Tall matrices times small weights, written into pooled buffers: the sum of x @ weight.T + bias.

`project_sum` and `project_each` are each other's backward pass. A layer with several weights
uses one of them, so that neither pass holds a second tall matrix just to add it to the first.
The operations themselves are outside autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.registry import Operation
from halograph.runtime import buffers


@Operation
def sum_of_products(xs: Sequence[Tensor], rights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The sum of x @ right over the pairs, plus bias."""
    out = buffers.empty((len(xs[0]), rights[0].size(1)), xs[0].dtype, xs[0].device)
    if bias is None:
        torch.mm(xs[0], rights[0], out=out)
    else:
        torch.addmm(bias, xs[0], rights[0], out=out)
    for x, right in zip(xs[1:], rights[1:], strict=True):
        add_product(out, x, right)
    return out


@Operation
def add_product(out: Tensor, x: Tensor, right: Tensor) -> Tensor:
    return out.addmm_(x, right)


@Operation
def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.t() @ x


@Operation
def column_sums(x: Tensor) -> Tensor:
    """[rows, width] to [width], as for the gradient of a bias."""
    return x.sum(0, dtype=sum_dtype(x.dtype))


@Operation
def parameter_gradients(
    grad: Tensor, xs: Sequence[Tensor], for_weights: Sequence[bool], for_bias: bool
) -> tuple[Sequence[Tensor | None], Tensor | None]:
    pairs = zip(xs, for_weights, strict=True)
    of_weights = [weight_gradient(grad, x) if needed else None for x, needed in pairs]
    return of_weights, column_sums(grad) if for_bias else None


def project_sum(xs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The sum of x @ weight.T over the pairs, plus bias."""
    return _ProjectSum.apply(*as_autocast(bias, *xs, *weights))


def project_each(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """x @ weight.T for each weight."""
    return _ProjectEach.apply(*as_autocast(x, *weights))


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """x + bias, in the type of x."""
    return _AddBias.apply(x, bias.to(x.dtype))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which `torch.nn.Linear` would multiply x here."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def as_autocast(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(compute_dtype(tensor)) for tensor in tensors]


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        return torch.add(x, bias, out=buffers.empty_like(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.sum(0)


class _ProjectSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        count = len(tensors) // 2
        return sum_of_products(tensors[:count], [w.t() for w in tensors[count:]], bias)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, (for_bias, *needed) = ctx.saved_tensors, ctx.needs_input_grad
        count, grad = len(tensors) // 2, grad.contiguous()
        grad_xs = [
            sum_of_products([grad], [weight], None) if need else None
            for weight, need in zip(tensors[count:], needed[:count], strict=True)
        ]
        of_weights, of_bias = parameter_gradients(grad, tensors[:count], needed[count:], for_bias)
        return of_bias, *grad_xs, *of_weights


class _ProjectEach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(sum_of_products([x], [weight.t()], None) for weight in weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (for_x, *needed) = ctx.saved_tensors, ctx.needs_input_grad
        grads = tuple(grad.contiguous() for grad in grads)
        grad_weights = [
            weight_gradient(grad, x) if need else None
            for grad, need in zip(grads, needed, strict=True)
        ]
        return sum_of_products(grads, weights, None) if for_x else None, *grad_weights
