"""A product beside a root weight, whose dense work also runs behind the transfers.

Composed of separate autograd functions, the root's products would come before the rows leave in
the forward pass, and after they have arrived in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.dense import (
    add_product,
    as_autocast,
    column_sums,
    sum_of_products,
    weight_gradient,
)
from halograph.sharded.product import Product


def product_with_root_weight(
    product: Product, x: Tensor, weight: Tensor, root_weight: Tensor, bias: Tensor | None
) -> Tensor:
    """product(x @ weight.T) + x @ root_weight.T + bias, for a constant product."""
    assert product.is_constant
    x, weight, root_weight = as_autocast(x, weight, root_weight)
    bias = None if bias is None else bias.to(sum_dtype(x.dtype))
    return _WithRootWeight.apply(product, x, weight, root_weight, bias)


def sums_and_targets(product: Product, x: Tensor) -> tuple[Tensor, Tensor]:
    """product(x), and as many of the first rows of x, for a constant product."""
    return _WithTargets.apply(product, x.contiguous())


class _WithTargets(torch.autograd.Function):
    """Autograd would pad the targets' gradient with zeros, and add up two tall matrices."""

    @staticmethod
    def forward(ctx: Any, product: Product, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.product, sums = product, product.run(x, None, lambda: None)[0]
        return sums, x[: len(sums)]

    @staticmethod
    @first_order
    def backward(ctx: Any, of_sums: Tensor, of_targets: Tensor) -> tuple[None, Tensor]:
        grad, _ = ctx.product.run_transposed(of_sums.contiguous(), lambda: None)
        grad[: len(of_targets)] += of_targets
        return None, grad


class _WithRootWeight(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, x: Tensor, weight: Tensor, root: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.product = product
        if any(ctx.needs_input_grad):
            product.prepare_backward()
        ctx.save_for_backward(x, weight, root, product.terms.values)
        projected = sum_of_products([x], [weight.t()], None)
        return product.run(projected, bias, lambda: sum_of_products([x], [root.t()], None))[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, root, _), grad = ctx.saved_tensors, grad.contiguous()
        _, for_x, for_weight, for_root, for_bias = ctx.needs_input_grad
        grad_x = grad_root = grad_bias = None

        def meanwhile() -> None:
            nonlocal grad_x, grad_root, grad_bias
            grad_x = sum_of_products([grad], [root], None) if for_x else None
            grad_root = weight_gradient(grad, x) if for_root else None
            grad_bias = column_sums(grad) if for_bias else None

        grad_projected, _ = ctx.product.run_transposed(grad, meanwhile)
        if grad_x is not None:
            add_product(grad_x, grad_projected, weight)
        grad_weight = weight_gradient(grad_projected, x) if for_weight else None
        return None, grad_x, grad_weight, grad_root, grad_bias
