"""Bringing the operands of a function onto the same rows, so that it can run on local tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.averaging import sparse_mean
from halograph.cluster.worker import current_worker
from halograph.sharded.reductions import all_reduce
from halograph.spread.layout import Layout
from halograph.spread.strides import contiguous
from halograph.spread.tensor import Spread


def shared(value: Any) -> Any:
    """A plain tensor, such as a weight, that each worker is about to use on its own rows.

    Its gradient is then put together from theirs. Any other value is returned as it is.
    """
    if not isinstance(value, Tensor) or not value.requires_grad or group.num_workers() == 1:
        return value
    gradients = current_worker().gradients
    if not torch.is_grad_enabled() or gradients.is_replicated(value):
        return value
    gradients.mark_synchronized(value)
    return _Shared.apply(value)


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if grad.is_sparse:
            return sparse_mean(current_worker().group, grad)
        return all_reduce(grad).to(grad.device) / group.num_workers()


def local_rows(value: Tensor, rows: Layout, axis: int = 0) -> Tensor:
    """Collective and differentiable: this worker's `rows` of a plain or spread tensor that has all
    of them along `axis`. Only one that is spread just so gives its own memory."""
    if isinstance(value, Spread) and value.axis == axis:
        route = rows.route_from(value.rows)
        if route is None:
            return value.local
        local = value.local
        route = route.moved(lambda index: index.to(local.device))
        return contiguous(route(local.movedim(axis, 0)).movedim(0, axis), axis)
    if isinstance(value, Spread):
        value = value.whole("a change of the spread axis")
    return shared(value).index_select(axis, rows.index.to(value.device))


def common_rows(tensors: Sequence[Spread]) -> Layout:
    """The layout for a result of these, which have as many rows each."""
    rows = tensors[0].rows
    for other in tensors[1:]:
        rows = rows if other.rows is rows else rows.joined(other.rows)
    return rows


def have_rows(tensors: Sequence[Tensor], total: int, axis: int) -> bool:
    """Whether each has `total` rows along `axis`, and is plain or spread along that."""
    return all(
        x.axis == axis and x.rows.total == total
        if isinstance(x, Spread)
        else x.dim() > axis and x.size(axis) == total and x.layout == torch.strided
        for x in tensors
    )


class Broadcast(NamedTuple):
    """Operands that broadcast against each other, as local tensors."""

    operands: list[Any]
    rows: Layout
    from_end: int  # The spread axis, counted as broadcasting does: -1 is the last.

    def result(self, local: Tensor) -> Spread:
        return Spread(local, self.rows, local.dim() + self.from_end)


def broadcast(values: Sequence[Any], rows: Layout | None = None) -> Broadcast | None:
    """Collective: the tensors among `values` on common `rows`, or None if they are spread along
    different axes, or one's single row is to serve all."""
    spread = [value for value in values if isinstance(value, Spread)]
    if not spread:
        return None
    from_end, total = spread[0].axis - spread[0].dim(), spread[0].rows.total
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(x.axis - x.dim() != from_end or x.rows.total != total for x in spread):
        return None
    if any(x.dim() >= -from_end and x.size(from_end) not in (1, total) for x in tensors):
        return None
    if any(not isinstance(x, Spread) and x.layout != torch.strided for x in tensors):
        return None
    rows = rows or common_rows(spread)

    def local(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        has_rows = value.dim() >= -from_end and value.size(from_end) == total
        return local_rows(value, rows, value.dim() + from_end) if has_rows else shared(value)

    return Broadcast([local(value) for value in values], rows, from_end)
