"""Reading rows by a spread index. The result lies where the index does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.spread.ids import ID_TYPES, addresses_of, as_vector, check_range
from halograph.spread.operands import shared
from halograph.spread.tensor import Function, Spread, named, rule


def look_up(x: Tensor, dim: int, index: Spread, *, wraps: bool = True) -> Any:
    """Collective: x indexed along `dim` by an index of any shape, or `NotImplemented`."""
    if not _can_read(x, dim, index):
        return NotImplemented
    dim, ids = dim % x.dim(), index.local
    if isinstance(x, Spread):
        addresses = addresses_of(ids, index.rows, x.rows, wraps=wraps)
        rows = addresses.to(x.local.device).read(x.local, dim, keep=x.local is x.rows.features)
    else:
        lowest = check_range(ids, x.size(dim), wraps=wraps, alone=index.rows.is_closed)
        places = ids.flatten().to(x.device)
        rows = shared(x).index_select(dim, places % x.size(dim) if lowest < 0 else places)
    return index.like(rows if ids.dim() == 1 else rows.unflatten(dim, ids.shape), dim + index.axis)


def _can_read(x: Tensor, dim: int, index: Tensor) -> bool:
    if not isinstance(index, Spread) or index.dtype not in ID_TYPES:
        return False
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        return False
    return x.axis == dim % x.dim() if isinstance(x, Spread) else x.layout == torch.strided


@rule(*named("index_select"))
def index_select(func: Function, input: Tensor, dim: int, index: Spread) -> Any:
    return look_up(input, dim, index, wraps=False) if index.dim() == 1 else NotImplemented


@rule(*named("take"))
def take(func: Function, input: Tensor, index: Spread) -> Any:
    if index.dtype != torch.int64 or (isinstance(input, Spread) and input.dim() > 1):
        return NotImplemented
    return look_up(input if input.dim() == 1 else input.flatten(), 0, index)


@rule(F.embedding)
def embedding(
    func: Function,
    input: Spread,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or not _can_read(weight, 0, input):
        return NotImplemented
    if not isinstance(weight, Spread):
        if not input.rows.count and not sparse:  # torch's second derivative fails without ids.
            return look_up(weight, 0, input, wraps=False)
        check_range(input.local, len(weight), wraps=False, alone=input.rows.is_closed)
        return input.like(func(input.local, shared(weight), padding_idx, sparse=sparse))
    if sparse or padding_idx is not None or weight.dim() != 2:
        return NotImplemented
    return look_up(weight, 0, input, wraps=False)


@rule(*named("gather"))
def gather(func: Function, input: Tensor, dim: int, index: Spread) -> Any:
    if not _can_read(input, dim, index) or index.dim() != input.dim():
        return NotImplemented
    dim, ids = dim % input.dim(), index.local
    others = [axis for axis in range(input.dim()) if axis != dim]
    if index.axis != dim or any(index.size(axis) > input.size(axis) for axis in others):
        return NotImplemented
    if not isinstance(input, Spread):
        check_range(ids, input.size(dim), wraps=False, alone=index.rows.is_closed)
        return index.like(shared(input).gather(dim, ids))
    # Workers may differ in which way they take, since both make the same exchange.
    has_whole_rows = all(index.size(axis) == input.size(axis) for axis in others)
    vector = as_vector(ids, dim) if has_whole_rows else None
    addresses = addresses_of(ids if vector is None else vector, index.rows, input.rows)
    addresses = addresses.to(input.local.device)
    if vector is not None:
        return index.like(addresses.read(input.local, dim))
    places = addresses.places.view(ids.shape)
    return index.like(addresses.extend(input.local, dim).gather(dim, places))
