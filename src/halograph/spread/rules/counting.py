"""Counting and comparing over the rows."""

from typing import Any

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange
from halograph.spread.operands import broadcast, local_rows
from halograph.spread.rules.extremes import extreme
from halograph.spread.rules.reductions import Dim, over_rows, total
from halograph.spread.tensor import Function, Spread, named, rule


@rule(*named("any all"))
def any_or_all(func: Function, x: Spread, dim: Dim = None, keepdim: bool = False) -> Any:
    if not (dims := over_rows(x, dim)):
        return NotImplemented
    own = func(x.local, dims, keepdim)
    needed = 1 if func.__name__ == "any" else group.num_workers()
    return (total(own.long()) >= needed).to(own.dtype)


@rule(*named("count_nonzero"))
def count_nonzero(func: Function, x: Spread, dim: Dim = None) -> Any:
    return total(func(x.local, dims)) if (dims := over_rows(x, dim)) else NotImplemented


def _holds_integers(x: Tensor) -> bool:
    is_integer = x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return isinstance(x, Spread) and is_integer and x.numel() > 0


@rule(*named("bincount"))
def bincount(func: Function, x: Spread, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if not _holds_integers(x) or x.dim() != 1 or minlength < 0:
        return NotImplemented
    if weights is not None and (weights.shape != x.shape or weights.requires_grad):
        return NotImplemented
    ids = x.local.long()
    highest, below_zero = extreme(torch.stack([ids, -ids]), [1], largest=True).flatten().tolist()
    if below_zero > 0:
        return NotImplemented
    length = max(highest + 1, minlength)
    if weights is None:
        return total(ids.bincount(minlength=length))
    # Without rows, torch would give integers.
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    return total(ids.bincount(local_rows(weights, x.rows), length).to(dtype))


@rule(*named("unique"))
def unique(
    func: Function,
    x: Spread,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    if not _holds_integers(x) or dim is not None or not sorted:
        return NotImplemented
    own, workers = x.local.unique(), group.num_workers()
    values = Exchange.sending([len(own)] * workers)(own.repeat(workers)).unique()
    if not (return_inverse or return_counts):
        return values
    inverse = torch.searchsorted(values, x.local.contiguous())
    results = [values, x.like(inverse)] if return_inverse else [values]
    if return_counts:
        results.append(total(inverse.flatten().bincount(minlength=len(values))))
    return tuple(results)


@rule(*named("equal allclose"))
def agree(func: Function, x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(other, Tensor):
        return NotImplemented
    if x.shape != other.shape:
        return False if func.__name__ == "equal" else NotImplemented
    with torch.no_grad():
        if not (local := broadcast([x, other])):
            return NotImplemented
        return not group.all_reduce_any(not func(*local.operands, *args, **kwargs))
