"""Places among a batch's nodes, within a model. Each worker's seeds come first in its own rows."""

import zlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.sampling.spread_batch import BatchNodes, Runs, Total, counts_of
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Function, Spread, named, rule


def _is_of_batch(x: Tensor) -> bool:
    return isinstance(x, Spread) and x.axis == 0 and isinstance(x.rows, BatchNodes)


def _own_slice(x: Tensor, key: Any) -> tuple[Any, ...] | None:
    """For the local rows, if the key is a slice of x's rows, and else only a basic one."""
    part, *others = key if isinstance(key, tuple) and key else (key,)
    if not _is_of_batch(x) or not isinstance(part, slice) or part == slice(None):
        return None
    if not all(each is None or each is ... or isinstance(each, int | slice) for each in others):
        return None
    # A bound may be the length of other rows, as in `x[: out.size(0)]`.
    start, stop = (end.count if isinstance(end, Total) else end for end in (part.start, part.stop))
    return slice(start, stop, part.step), *others


@rule(Tensor.__getitem__, first=True)
def get_slice(func: Function, x: Spread, key: Any) -> Any:
    if (own := _own_slice(x, key)) is None:
        return NotImplemented
    return Spread(x.local[own], x.rows.of_own_slice(own[0]))  # type: ignore[arg-type]


@rule(*named("narrow"), first=True)
def narrow(func: Function, input: Spread, dim: int, start: int, length: int) -> Any:
    if not _is_of_batch(input) or dim % input.dim():
        return NotImplemented
    return input[start : start + length if start else length]


@rule(Tensor.__setitem__, first=True)
def set_slice(func: Function, x: Spread, key: Any, value: Any) -> Any:
    if group.num_workers() == 1 or (own := _own_slice(x, key)) is None:
        return NotImplemented
    part: Any = x[key]
    if isinstance(value, Tensor):
        value = local_rows(value.expand(part.shape), part.rows)
    x.local[own] = value
    return None


@rule(Tensor.__getitem__, first=True)
def get_places(func: Function, x: Spread, key: Any) -> Any:
    """Plain places that differ between workers are their own. Equal ones that reach beyond some
    worker's rows are places in the whole, unless they are the first. Others could be either."""
    ids, *others = key if isinstance(key, tuple) and key else (key,)
    if group.num_workers() == 1 or not _is_of_batch(x) or type(ids) is not Tensor:
        return NotImplemented
    if ids.dtype not in (torch.int32, torch.int64) or not ids.dim():
        return NotImplemented
    digests, beyond = group.all_gather(
        [zlib.crc32(ids.cpu().numpy().tobytes()), bool((ids >= x.rows.count).any())]
    )
    if len(set(digests)) == 1:
        first = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
        may_be_own = not beyond.any() or (len(ids) < x.rows.total and ids.equal(first))
        return _refuse("An index") if may_be_own and ids.numel() else NotImplemented
    if beyond.any() or not all(isinstance(each, int | slice) for each in others):
        return NotImplemented
    rows = Runs(counts_of(ids.size(-1))[0], nodes=x.rows.nodes)
    return Spread(x.local[key], rows, ids.dim() - 1)


@rule(*named("index_select"), first=True)
def index_select(func: Function, input: Spread, dim: int, index: Tensor) -> Any:
    is_on_rows = _is_of_batch(input) and dim % input.dim() == 0
    return get_places(func, input, index) if is_on_rows else NotImplemented


@rule(*named("split split_with_sizes tensor_split"), first=True)
def split(func: Function, x: Spread, sizes: Any, dim: int = 0) -> Any:
    if _is_of_batch(x) and x.rows.has_copies and dim % x.dim() == 0 and not isinstance(sizes, int):
        _refuse(f"`{func.__name__}`")
    return NotImplemented


def _refuse(taker: str) -> NoReturn:
    raise HalographError(
        f"{taker} names places in a batch, of whose rows each worker holds a part with its own "
        "seeds first. Take a slice, as `x[: batch.batch_size]`, or give the loader a Data from "
        "hg.distribute, whose batches are PyG's own."
    )
