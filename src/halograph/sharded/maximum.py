"""The maximum over neighbours on all workers, with each transfer behind a pass over local edges.

Tied entries share a gradient evenly, wherever they are. So in the backward pass a partial maximum
first tells its row's owner how many entries tie for it, and then gets their share.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.maximum import (
    MAXIMUM,
    TIES,
    gradient_of_rows,
    gradient_of_values,
    scan,
    ties_of,
)
from halograph.runtime.context import current_runtime
from halograph.sharded.edge_parts import EdgeParts


def partial_cost(dtype: torch.dtype) -> float:
    """In rows: a partial maximum takes three transfers in the type of sums, and a row two."""
    return 3 * sum_dtype(dtype).itemsize / (2 * dtype.itemsize)


def maximum_in_parts(parts: EdgeParts, x: Tensor, values: tuple[Tensor, ...] | None) -> Tensor:
    """Collective: as `kernels.ops.maximum`, with the values that `parts.split_values` gives."""
    wide = [None] * 3 if values is None else [each.to(sum_dtype(x.dtype)) for each in values]
    return _Maximum.apply(parts, x.contiguous(), *wide).to(x.dtype)


class _Maximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: EdgeParts, x: Tensor, *values: Tensor | None) -> Tensor:
        local, fetched, served = values
        rows = parts.sources.send(x)
        given = scan(MAXIMUM, parts.served, x, served)
        partials = parts.targets.send_back(given)
        result = scan(MAXIMUM, parts.local, x, local).index_fill_(0, parts.outer_rows, -torch.inf)
        halo = rows.wait()
        scan(MAXIMUM, parts.fetched, halo, fetched, into=result)
        taken = partials.wait()
        scan(MAXIMUM, parts.targets.pick.transposed, taken, None, into=result)
        ctx.parts = parts
        ctx.save_for_backward(x, halo, given, taken, result, *values)
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, halo, given, taken, result, local, fetched, served = ctx.saved_tensors
        parts, sources, targets = ctx.parts, ctx.parts.sources, ctx.parts.targets
        counts = targets.send_back(scan(TIES, parts.served, x, served, given))
        ties = ties_of(parts.local, x, local, result)
        scan(TIES, parts.fetched, halo, fetched, result, into=ties)
        lost = taken != targets.copies(result)
        targets.add_back(counts.wait().masked_fill(lost, 0), ties)
        share = torch.div(grad, ties, out=ties)

        with current_runtime().timeline.span("messages", x.device):
            shares = targets.exchange.start(targets.copies(share).masked_fill_(lost, 0)).watch()
        grad_halo = gradient_of_rows(parts.fetched, halo, fetched, result, share)
        returning = sources.send_back(grad_halo.to(x.dtype))
        grad_x = gradient_of_rows(parts.local, x, local, result, share)
        given_share = shares.wait()
        gradient_of_rows(parts.served, x, served, given, given_share, into=grad_x)
        grad_values: list[Tensor | None] = [None] * 3
        if any(ctx.needs_input_grad[2:]):
            grad_values = [
                gradient_of_values(parts.local, x, local, result, share),
                gradient_of_values(parts.fetched, halo, fetched, result, share),
                gradient_of_values(parts.served, x, served, given, given_share),
            ]
        return None, sources.add_back(returning.wait(), grad_x).to(x.dtype), *grad_values
