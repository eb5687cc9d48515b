"""Cutting a tensor along its spread axis, and putting tensors together along it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.reductions import all_stacked
from halograph.spread import selections
from halograph.spread.mirrors import Mirror, tied
from halograph.spread.operands import local_rows, shared
from halograph.spread.strides import contiguous
from halograph.spread.subscripts import key_of
from halograph.spread.tensor import Function, Spread, named, rule


def some_rows(x: Spread, part: slice) -> Tensor:
    """Collective: a view of a slice of the rows."""
    wanted, axis = range(x.rows.total)[part], x.axis
    if wanted.step < 0:
        raise ValueError("step must be greater than zero")
    if len(wanted) == 1 < x.rows.total:  # Only a plain row broadcasts against all the others.
        return one_row(x, wanted.start).unsqueeze(axis)
    selections.require_same(wanted)
    if len(wanted) == x.rows.total:
        return x.like(x.local[...])
    rows, (places,) = selections.by_range(x.rows, wanted)
    places = places.to(x.device)
    has_gaps = x.shape[:axis].numel() > 1 or wanted.step > 1
    mirror = Mirror(
        x,
        lambda x: x.local.index_select(axis, places),
        lambda x, own: x.local.__setitem__(key_of({axis: places}), own),
        gapped_size=x.numel() // x.rows.total * len(wanted) if has_gaps else None,
    )
    return tied(Spread(mirror.copy, rows, axis), [mirror])


def one_row(x: Spread, row: int) -> Tensor:
    """Collective: a plain view of one row, which its holder sends to all."""
    if not -x.rows.total <= row < x.rows.total:
        raise IndexError(f"index {row} is out of bounds for {x.rows.total} rows")
    row, axis = row % x.rows.total, x.axis
    selections.require_same(wanted := range(row, row + 1))
    rows, (places,) = selections.by_range(x.rows, wanted)
    places = places.to(x.device)

    def read(x: Spread) -> Tensor:
        return Spread(x.local.index_select(axis, places), rows, axis).whole("a row", asked=True)

    def write(x: Spread, whole: Tensor) -> None:
        x.local[key_of({axis: places})] = local_rows(whole, rows, axis)

    mirror = Mirror(x, read, write)
    return tied(mirror.copy.select(axis, 0), [mirror])


@rule(*named("select"))
def select(func: Function, input: Spread, dim: int, index: int) -> Any:
    return one_row(input, int(index)) if _is_spread_along(input, dim) else NotImplemented


@rule(*named("narrow"))
def narrow(func: Function, input: Spread, dim: int, start: int, length: int) -> Any:
    if not _is_spread_along(input, dim):
        return NotImplemented
    start = int(start) + (input.rows.total if start < 0 else 0)
    if not 0 <= start <= start + length <= input.rows.total:
        return NotImplemented
    return some_rows(input, slice(start, start + length))


@rule(*named("split split_with_sizes chunk"))
def split(func: Function, input: Spread, sizes: Any, dim: int = 0) -> Any:
    if not _is_spread_along(input, dim):
        return NotImplemented
    lengths = map(len, func(torch.empty(input.rows.total, 0), sizes))
    return tuple(
        some_rows(input, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0))
    )


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(func: Function, tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Any:
    dim = dim if axis is None else axis
    spread = [x for x in tensors if isinstance(x, Spread)]
    if not spread or not all(_is_spread_along(x, dim) for x in spread):
        return NotImplemented
    first = spread[0]
    pieces, locals_ = [], []
    for x in tensors:
        if isinstance(x, Spread) and x.dim() == first.dim():
            pieces.append(x.rows)
            locals_.append(x.local)
        elif x.shape == (0,) and not isinstance(x, Spread):  # torch lets it join any shape.
            locals_.append(x)
        elif x.dim() == first.dim() and x.layout == torch.strided:
            pieces.append(first.rows.for_total(x.size(dim)))  # So a loop lies with its node.
            locals_.append(local_rows(x, pieces[-1], first.axis))
        else:
            return NotImplemented
    if first.dim() == 1 and any(x.requires_grad and not len(x) for x in locals_):
        # torch would cut an empty vector off from second derivatives, on this worker alone.
        local = torch.cat([x[:, None] for x in locals_]).squeeze(1).clone()
    else:
        local = contiguous(torch.cat(locals_, dim), first.axis)
    return Spread(local, selections.concatenated(pieces), first.axis)


@rule(*named("flip"))
def flip(func: Function, input: Spread, *given: Any, dims: Any = None) -> Any:
    if dims is None:
        dims = given[0] if len(given) == 1 else given
    dims = [dims] if isinstance(dims, int) else list(dims)
    others = [dim for dim in dims if not _is_spread_along(input, dim)]
    if len(others) != len(dims) - 1:
        return NotImplemented
    return Spread(input.local.flip(others), selections.flipped(input.rows), input.axis)


@rule(*named("cumsum"))
def cumsum(func: Function, input: Spread, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Each worker adds up one run of the rows, and then adds the sums of the runs before it."""
    if not _is_spread_along(input, dim):
        return NotImplemented
    runs = input.rows.even(input.rows.total)
    sums = local_rows(input, runs, input.axis).cumsum(dim, dtype=dtype)
    last = sums.movedim(dim, 0)[-1:].sum(0, dtype=sums.dtype)  # Zeros without any rows.
    before = shared(all_stacked(last).to(sums.device))[: group.rank()].sum(0, dtype=sums.dtype)
    return Spread(sums + before.unsqueeze(dim), runs, input.axis)


def _is_spread_along(x: Tensor, dim: int) -> bool:
    return isinstance(x, Spread) and dim in (x.axis, x.axis - x.dim())
