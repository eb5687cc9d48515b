"""Writing to rows by an index. Every such function is a case of `_scatter`.

A plain target is spread for the call, so it takes a reduce-scatter and an all-gather, which are the
two halves of an all-reduce.
"""

import math
from typing import Any

import torch
from torch import Tensor

from halograph.spread.ids import ID_TYPES, addresses_of, as_vector, expanded
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.scattering import Scattering
from halograph.spread.selections import require_same
from halograph.spread.strides import contiguous
from halograph.spread.tensor import Function, Spread, named, rule

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@rule(*named("scatter_reduce scatter_reduce_"))
def scatter_reduce(
    func: Function,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if reduce not in _REDUCTIONS or index.shape != src.shape:
        return NotImplemented
    return _scatter(func, input, dim, index, src, reduce, include_self=include_self)


@rule(*named("scatter_add scatter_add_"))
def scatter_add(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return scatter_reduce(func, input, dim, index, src, "sum")


@rule(*named("scatter scatter_"))
def scatter(func: Function, input: Tensor, dim: int, index: Tensor, src: Tensor | float) -> Any:
    if not isinstance(src, Tensor):
        src = _constant(src, input).expand(index.shape)
    return _scatter(func, input, dim, index, src) if index.shape == src.shape else NotImplemented


@rule(*named("index_add index_add_"))
def index_add(
    func: Function, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Any:
    if index.dim() != 1 or not (alpha == 1 or source.is_floating_point()):
        return NotImplemented
    return _scatter(func, input, dim, index, source if alpha == 1 else source * alpha, "sum")


@rule(*named("index_copy index_copy_"))
def index_copy(func: Function, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    is_valid = index.dim() == 1 and index.dtype == torch.int64
    return _scatter(func, input, dim, index, source) if is_valid else NotImplemented


@rule(*named("index_fill index_fill_"))
def index_fill(func: Function, input: Tensor, dim: int, index: Tensor, value: float) -> Any:
    if isinstance(value, Tensor) or index.dim() != 1 or index.dtype != torch.int64:
        return NotImplemented
    return _put(func, input, dim, index, value, False)


@rule(*named("index_put index_put_"))
def index_put(
    func: Function, input: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False
) -> Any:
    if len(indices) != 1:
        return NotImplemented
    return _put(func, input, 0, indices[0], values, accumulate)


def put(x: Tensor, dim: int, index: Spread, values: Any, accumulate: bool = False) -> Any:
    """Collective: assign to x indexed along `dim`. Gives x, or `NotImplemented`."""
    return _put(Tensor.index_put_, x, dim, index, values, accumulate)


def _put(func: Function, x: Tensor, dim: int, index: Tensor, values: Any, accumulate: bool) -> Any:
    if not isinstance(index, Spread) or index.dim() != 1 or not -x.dim() <= dim < x.dim():
        return NotImplemented
    if isinstance(values, bool | int | float):
        values = _constant(values, x)
    shape = list(x.shape)
    shape[dim] = len(index)
    if not isinstance(values, Tensor) or values.dim() > x.dim():
        return NotImplemented
    if any(size not in (1, full) for size, full in zip(values.shape[::-1], shape[::-1])):  # noqa: B905
        return NotImplemented
    if values.dim() == 0:
        values = values.to(x.device)
    values = values if list(values.shape) == shape else values.expand(shape)
    return _scatter(func, x, dim, index, values, "sum" if accumulate else None, wraps=True)


def _constant(number: float, like: Tensor) -> Tensor:
    return torch.full((), number, dtype=like.dtype, device=like.device)


def _scatter(
    func: Function,
    target: Tensor,
    dim: int,
    index: Tensor,
    entries: Tensor,
    how: str | None = None,
    *,
    include_self: bool = True,
    wraps: bool = False,
) -> Any:
    """Reduces `entries` into `target`, or with no `how` assigns them. `index` has their shape, or
    is a vector along `dim`. `func` only says by its name whether that happens in place."""
    if not _fits(target, dim, index, entries):
        return NotImplemented
    dim, in_place = dim % target.dim(), func.__name__.endswith("_")
    first = next(x for x in (index, entries, target) if isinstance(x, Spread))
    held = first.rows if first is not target else first.rows.for_total(entries.size(dim))
    rows = target.rows if isinstance(target, Spread) else held.for_total(target.size(dim))

    ids = _local_ids(index, held, dim)
    local, own = local_rows(entries, held, dim), local_rows(target, rows, dim)
    addresses = addresses_of(ids, held, rows, wraps=wraps).to(own.device)
    places = addresses.places.view(ids.shape)
    places = expanded(places, dim, local.shape) if ids.dim() == 1 else places

    if how is not None and addresses.exchange is None:
        result = own if in_place else own.clone()
        if how == "sum" and include_self:
            result.scatter_add_(dim, places, local)
        else:
            result.scatter_reduce_(dim, places, local, how, include_self=include_self)
    else:
        scattering = Scattering(addresses, places.movedim(dim, 0))
        start, local = own.movedim(dim, 0).clone(), local.movedim(dim, 0)
        if how is None:
            order = expanded(held.index.to(own.device), 0, local.shape)
            result = scattering.assign(start, local, order)
        else:
            result = scattering.reduce(start, local, how, include_self)
        result = result.movedim(0, dim)
        result = own.copy_(result) if in_place else contiguous(result, dim)

    spread = Spread(result, rows, dim)
    if isinstance(target, Spread):
        return target if in_place else spread
    if not in_place and rows is held.nodes_of_total(rows.total):
        return spread
    # One number for each node, as a degree is, is no more than every worker keeps anyway.
    is_small = rows.total < max(held.nodes.total, 2) or math.prod(target.shape) == rows.total
    whole = spread.whole(func.__name__, asked=is_small)
    return target.copy_(whole) if in_place else whole


def _fits(target: Tensor, dim: int, index: Tensor, entries: Tensor) -> bool:
    if not isinstance(dim, int) or not -target.dim() <= dim < target.dim():
        return False
    dim = dim % target.dim()
    if index.dtype not in ID_TYPES or entries.dtype != target.dtype:
        return False
    if entries.dim() != target.dim() or index.shape not in (entries.shape, (entries.size(dim),)):
        return False
    if any(entries.size(d) != target.size(d) for d in range(target.dim()) if d != dim):
        return False
    along = ((target, dim), (entries, dim), (index, dim if index.dim() > 1 else 0))
    return all(
        x.axis == axis if isinstance(x, Spread) else x.layout == torch.strided for x, axis in along
    )


def _local_ids(index: Tensor, held: Layout, dim: int) -> Tensor:
    """This worker's part of the index, as a vector if it is expanded from one."""
    ids = index.local if isinstance(index, Spread) else index
    vector = ids if ids.dim() == 1 else as_vector(ids, dim)
    ids, axis = (ids, dim) if vector is None else (vector, 0)
    if isinstance(index, Spread):
        return ids
    require_same(ids)
    return local_rows(ids, held, axis)
