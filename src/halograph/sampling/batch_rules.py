"""The functions that differ within a model on a batch from a `Graph`."""

import re
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.sampling.merged_nodes import MergedNodes
from halograph.sampling.spread_batch import AllHops, BatchNodes, Runs, counts_of, refuse_all_hops
from halograph.spread.tensor import RULES, Function, Spread, named, rule, spread_in

_SCATTERS = (
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
    "index_add index_add_ index_reduce index_reduce_ bincount"
)


@rule(Tensor.__getitem__, first=True)
def first_rows(func: Function, x: Tensor, key: Any) -> Any:
    """`batch.batch_size` is each worker's own, and so is `x[: batch.batch_size]`."""
    if not isinstance(x, Spread) or x.axis != 0 or not isinstance(x.rows, BatchNodes):
        return NotImplemented
    part, *others = key if isinstance(key, tuple) and key else (key,)
    is_basic = isinstance(part, slice) and all(isinstance(each, int | slice) for each in others)
    if not is_basic or part == slice(None):
        return NotImplemented
    local = x.local[key]
    return Spread(local, Runs(counts_of(len(local))[0], x.rows.keys[part], x.rows.nodes))


_IN_PLACE = [
    *(each for each in RULES if re.fullmatch(r"[a-z]\w*_", getattr(each, "__name__", ""))),
    *named("__iadd__ __isub__ __imul__ __itruediv__ __setitem__", Tensor),
]


@rule(*_IN_PLACE, first=True)
def deepen(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As in `x += conv(x, edge_index)`, after which x is a layer deeper."""
    if isinstance(x, Spread) and isinstance(x.rows, BatchNodes):
        for other in spread_in(args, kwargs):
            x.rows = x.rows.joined(other.rows)
    return NotImplemented


@rule(F.batch_norm, first=True)
def batch_norm(func: Function, input: Spread, *args: Any, training: bool, **kwargs: Any) -> Any:
    """Each node counts once, however many workers have drawn it."""
    if not (training and _has_copies(input) and input.axis == 0):
        return NotImplemented
    distinct = _distinct(input)
    normed = func(distinct.spread(input.local), *args, training=True, **kwargs)
    return input.like(distinct.of_reached(normed))


@rule(*named("mean var std var_mean std_mean"), first=True)
def statistic(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    if not (_has_copies(input) and _reduces_rows(input, *args, **kwargs)):
        return NotImplemented
    return func(_distinct(input).spread(input.local, input.axis), *args, **kwargs)


@rule(*named("sum"), first=True)
def total(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    if _has_copies(input) and _reduces_rows(input, *args, **kwargs):
        _warn_of_copies(func)
    return NotImplemented


@rule(*named(_SCATTERS), first=True)
def scatter(func: Function, *args: Any, **kwargs: Any) -> Any:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Spread)]
    ids = [x for x in given if not x.is_floating_point()]
    if any(isinstance(x.rows.gathers, AllHops) for x in ids):
        refuse_all_hops(f"`{func.__name__}`")
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if isinstance(dim, int) and any(_has_copies(x) and dim % x.dim() == x.axis for x in given[1:]):
        _warn_of_copies(func)
    return NotImplemented


@rule(torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default, first=True)
def sparse(func: Function, *args: Any, **kwargs: Any) -> Any:
    return scatter(torch.sparse_coo_tensor, *args, **kwargs)


def _has_copies(x: Tensor) -> bool:
    return isinstance(x, Spread) and isinstance(x.rows, BatchNodes) and group.num_workers() > 1


def _distinct(x: Spread) -> MergedNodes:
    assert isinstance(x.rows, BatchNodes)
    return x.rows.distinct


def _reduces_rows(x: Spread, dim: Any = None, *_: Any, **kwargs: Any) -> bool:
    dim = kwargs.get("axis", dim)
    if dim is None or isinstance(dim, bool) or dim in ((), []):  # As in `std(False)`.
        return True
    return x.axis in [each % x.dim() for each in (dim if isinstance(dim, tuple | list) else [dim])]


def _warn_of_copies(func: Function) -> None:
    """A sum that left them out would no longer fit `len(x)`."""
    warnings.warn(
        f"`{func.__name__}` covers all nodes of a batch, and counts a node once for each worker "
        "that drew it, so the result depends on the number of workers. It does not if the loader "
        "is given a Data from hg.distribute.",
        stacklevel=1,
    )
