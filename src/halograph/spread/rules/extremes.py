"""Maxima and minima over the rows, and the softmaxes that start from one.

As in torch, NaN beats every number. Ties share the gradient, unless the call names one winner,
which is then the first in the user's order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.sharded.reductions import all_stacked
from halograph.spread.rules.reductions import Dim, over_rows, result_dtype, total, wide
from halograph.spread.strides import contiguous
from halograph.spread.tensor import Function, Spread, named, rule


def extreme(local: Tensor, dims: Sequence[int], largest: bool) -> Tensor:
    """Collective: the extremes of all workers' numbers along `dims`, which stay with size 1."""
    reduce = torch.amax if largest else torch.amin
    dtype = wide(local.dtype)
    if local.numel():
        own = reduce(local.detach(), tuple(dims), keepdim=True).to(dtype)
    else:
        shape = [1 if axis in dims else size for axis, size in enumerate(local.shape)]
        limit = torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
        own = local.new_full(shape, -limit - 1 if largest else limit, dtype=dtype)
    return reduce(all_stacked(own), 0).to(local.device, local.dtype)


def _ordered(x: Spread, dim: Dim) -> tuple[int, ...] | None:
    """`over_rows`, if there is something to compare."""
    dims = over_rows(x, dim)
    return dims if dims and x.numel() and not x.is_complex() else None


def _needs_grad(x: Spread) -> bool:
    return x.local.requires_grad and torch.is_grad_enabled()


def _shared_by(ties: Tensor, x: Spread, dims: tuple[int, ...], peak: Tensor) -> Tensor:
    """Collective: `peak`, with the gradient of the mean of the numbers that tie for it."""
    weights = ties.to(wide(x.dtype))
    parts = [(x.local * weights).sum(dims, keepdim=True), weights.sum(dims, keepdim=True)]
    sums, counts = total(torch.stack(parts))
    result = (sums / counts.detach()).to(x.dtype, copy=True)
    result.detach().copy_(peak)  # Their mean may have rounded, or met an infinity.
    return result


def _first_place(x: Spread, dims: Sequence[int], peak: Tensor) -> tuple[Tensor, Tensor]:
    """Collective: where `peak` first is among the flattened `dims`, and the mask of that here."""
    places = x.local.new_zeros((), dtype=torch.int64)
    for axis in dims:
        along = x.rows.index if axis == x.axis else torch.arange(x.size(axis))
        shape = [len(along) if each == axis else 1 for each in range(x.dim())]
        places = places * x.size(axis) + along.to(x.device).view(shape)
    ties = (x.local == peak) | x.local.isnan()
    first = extreme(torch.where(ties, places, x.numel()), dims, largest=False)
    return first, places == first


@rule(*named("amax amin"))
def extremes(func: Function, x: Spread, dim: Dim = (), keepdim: bool = False) -> Any:
    if dim is None or not (dims := _ordered(x, None if dim in ((), []) else dim)):
        return NotImplemented
    peak = extreme(x.local, dims, "max" in func.__name__)
    if _needs_grad(x):
        peak = _shared_by(x.local == peak, x, dims, peak)
    return peak if keepdim else peak.squeeze(dims)


@rule(*named("max min"))
def extreme_of_all(func: Function, x: Spread) -> Any:
    if not (dims := _ordered(x, None)):
        return NotImplemented
    peak = extreme(x.local, dims, "max" in func.__name__)
    if _needs_grad(x):
        peak = _shared_by((x.local == peak) | x.local.isnan(), x, dims, peak)
    return peak.squeeze()


@rule(*named("max min"))
def extremes_and_places(func: Function, x: Spread, dim: int, keepdim: bool = False) -> Any:
    if not isinstance(dim, int) or not (dims := _ordered(x, dim)):
        return NotImplemented
    peak = extreme(x.local, dims, "max" in func.__name__)
    first, wins = _first_place(x, dims, peak)
    if _needs_grad(x):
        peak = total(x.local.where(wins, 0).sum(dims, keepdim=True)).to(x.dtype)
    pair = [each if keepdim else each.squeeze(dims) for each in (peak, first)]
    return getattr(torch.return_types, func.__name__)(pair)


@rule(*named("argmax argmin"))
def places(func: Function, x: Spread, dim: int | None = None, keepdim: bool = False) -> Any:
    if not (dims := _ordered(x, dim)):
        return NotImplemented
    result_dtype(func, x, dim)
    first, _ = _first_place(x, dims, extreme(x.local, dims, "max" in func.__name__))
    return first if keepdim else first.squeeze(dims)


@rule(*named("logsumexp"), torch.special.logsumexp)
def log_sum_exp(func: Function, x: Spread, dim: Dim, keepdim: bool = False) -> Any:
    if not (dims := _ordered(x, dim)):
        return NotImplemented
    dtype = result_dtype(func, x, dim)
    local = x.local.to(wide(dtype))
    peak = extreme(local, dims, largest=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    result = (total((local - peak).exp().sum(dims, keepdim=True)).log() + peak).to(dtype)
    return result if keepdim else result.squeeze(dims)


@rule(*named("softmax log_softmax", torch, Tensor, F, torch.special))
def softmax(func: Function, x: Spread, dim: int, dtype: Any = None, *, _stacklevel: int = 3) -> Any:
    if not isinstance(dim, int) or not (dims := _ordered(x, dim)):
        return NotImplemented
    result = result_dtype(func, x, dim, dtype=dtype)
    local = x.local.to(result).to(wide(result))
    shifted = local - extreme(local, dims, largest=True)
    powers = shifted.exp()
    sums = total(powers.sum(dims, keepdim=True))
    out = shifted - sums.log() if "log" in func.__name__ else powers / sums
    return x.like(contiguous(out.to(result), x.axis))
