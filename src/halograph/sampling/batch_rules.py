"""The functions that differ within a model on a batch from a `Graph`."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.sampling.spread_batch import (
    AllHops,
    BatchNodes,
    Runs,
    TotalWithCopies,
    counts_of,
    nodes_with_copies,
    refuse_all_hops,
)
from halograph.sharded import reductions
from halograph.spread.own_numbers import refuse_copies
from halograph.spread.own_rows import operands
from halograph.spread.tensor import (
    RULES,
    Function,
    Spread,
    by_rule,
    gathered,
    named,
    rule,
    spread_in,
)

_SCATTERS = (
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ "
    "index_add index_add_ index_reduce index_reduce_ bincount"
)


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
    if not (training and _has_copies(input)):
        return NotImplemented
    if not (nodes := nodes_with_copies(input)) or input.axis:
        refuse_copies("A batch norm")
    normed = func(nodes.distinct.spread(input.local), *args, training=True, **kwargs)
    return input.like(nodes.distinct.of_reached(normed))


@rule(*named("mean nanmean var std var_mean std_mean max min amax amin"), first=True)
def statistic(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    if not (_has_copies(input) and _is_along_rows(input, *args, **kwargs)):
        return NotImplemented
    if not (nodes := nodes_with_copies(input)):
        if func.__name__.endswith(("max", "min")):  # Copies of an edge are alike.
            return NotImplemented
        refuse_copies(f"`{func.__name__}`")
    return func(nodes.distinct.spread(input.local, input.axis), *args, **kwargs)


@rule(*named("sum nansum count_nonzero logsumexp prod cumsum median argmax argmin"), first=True)
def total(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    """A sum that left the copies out would no longer fit `len(x)`."""
    if _has_copies(input) and _is_along_rows(input, *args, **kwargs):
        refuse_copies(f"`{func.__name__}`")
    return NotImplemented


@rule(*named("softmax log_softmax", torch, Tensor, F), first=True)
def softmax(func: Function, input: Spread, dim: int | None = None, *_: Any, **options: Any) -> Any:
    return NotImplemented if dim is None else total(func, input, dim)


@rule(F.scaled_dot_product_attention, F.multi_head_attention_forward, first=True)
def attention(func: Function, query: Tensor, key: Spread, *_: Any, **options: Any) -> Any:
    return total(func, key, -2 if func is F.scaled_dot_product_attention else 0)


@rule(reductions.sum, first=True)
def of_all_workers(func: Function, values: Spread) -> Any:
    """It counts what it counts outside a model."""
    return (
        func(Spread(values.local, Runs(counts_of(values.rows.count)[0]), values.axis))
        if _has_copies(values)
        else NotImplemented
    )


@rule(
    *named("matmul __matmul__ __rmatmul__ mm bmm mv dot einsum norm"),
    *named("norm vector_norm", torch.linalg),
    F.kl_div,
    *(getattr(F, name) for name in dir(F) if re.fullmatch(r"[a-z]\w*_(loss|entropy\w*)", name)),
    first=True,
)
def keeping_rows(func: Function, *args: Any, **kwargs: Any) -> Any:
    """These run only where they give one row for each row."""
    given = [x for x in operands(args, kwargs) if isinstance(x, Spread) and x.rows.has_copies]
    if not given:
        return NotImplemented
    result = by_rule(func, args, kwargs, but=keeping_rows)
    result = gathered(func, args, kwargs) if result is NotImplemented else result
    axes = result.shape.count(given[0].rows.total)
    if not axes or (axes > 1 and len(given) > 1):
        refuse_copies(f"`{func.__name__.strip('_')}`")
    return result


@rule(*named("div div_ __truediv__ __itruediv__ mul mul_ __mul__ __rmul__ __imul__"), first=True)
def by_length(func: Function, input: Any, other: Any = None, **options: Any) -> Any:
    if isinstance(other, TotalWithCopies):
        refuse_copies("The number of rows")
    return NotImplemented


@rule(*named(_SCATTERS), first=True)
def scatter(func: Function, *args: Any, **kwargs: Any) -> Any:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Spread)]
    ids = [x for x in given if not x.is_floating_point()]
    if any(isinstance(x.rows.gathers, AllHops) for x in ids):
        refuse_all_hops(f"`{func.__name__}`")
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if isinstance(dim, int) and any(_has_copies(x) and dim % x.dim() == x.axis for x in given[1:]):
        refuse_copies(f"`{func.__name__}`")
    return NotImplemented


@rule(torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default, first=True)
def sparse(func: Function, *args: Any, **kwargs: Any) -> Any:
    return scatter(torch.sparse_coo_tensor, *args, **kwargs)


def _has_copies(x: Tensor) -> bool:
    return isinstance(x, Spread) and x.rows.has_copies


def _is_along_rows(x: Spread, dim: Any = None, *_: Any, **kwargs: Any) -> bool:
    dim = kwargs.get("axis", kwargs.get("other", dim))
    if isinstance(dim, Tensor):  # As in `max(x, other)`.
        return False
    if dim is None or isinstance(dim, bool) or dim in ((), []):  # As in `std(False)`.
        return True
    return x.axis in [each % x.dim() for each in (dim if isinstance(dim, tuple | list) else [dim])]
