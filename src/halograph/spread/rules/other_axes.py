"""Functions along axes that are not the spread one, which so treat each row by itself."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.spread.layout import Layout
from halograph.spread.operands import broadcast, common_rows, have_rows, local_rows
from halograph.spread.strides import contiguous
from halograph.spread.tensor import Function, Spread, named, rule

_DIM_FIRST = """
    sum nansum mean nanmean prod amax amin aminmax max min argmax argmin any all logsumexp
    count_nonzero median nanmedian mode std var std_mean var_mean softmax log_softmax softmin
    cumsum cumprod cummax cummin logcumsumexp select narrow index_select
"""
_DEVIATIONS = named("std var std_mean var_mean")
_DIM_SECOND = "norm vector_norm roll repeat_interleave"

# Each function's `dim`: its place among the arguments after the tensor, and its default.
_DIMS: dict[Function, tuple[int, int | None]] = {
    **dict.fromkeys(named(_DIM_FIRST, torch, Tensor, F, torch.special), (0, None)),
    **dict.fromkeys(named("unbind"), (0, 0)),
    **dict.fromkeys(named("sort argsort glu", torch, Tensor, F), (0, -1)),
    **dict.fromkeys(named(_DIM_SECOND, torch, Tensor, torch.linalg), (1, None)),
    **dict.fromkeys(named("split split_with_sizes chunk tensor_split"), (1, 0)),
    **dict.fromkeys(named("topk kthvalue"), (1, -1)),
    F.normalize: (1, 1),
}


def _other_dims(dim: object, x: Spread) -> list[int] | None:
    """The axes that `dim` names, if there are some and the spread one is not among them."""
    dims = dim if isinstance(dim, list | tuple) else (dim,)
    if not dims or any(type(each) is not int for each in dims):
        return None
    positive = [each % x.dim() for each in dims]
    return None if x.axis in positive else positive


@rule(*_DIMS)
def along(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread):
        return NotImplemented
    if any(isinstance(value, Spread) for value in (*args, *kwargs.values())):
        return NotImplemented
    place, dim = _DIMS[func]
    for name in ("dim", "dims", "axis"):
        dim = kwargs.get(name, dim)
    if not (dims := _other_dims(args[place] if place < len(args) else dim, input)):
        return NotImplemented
    is_padded = not input.rows.count and func in _DEVIATIONS  # They warn of an empty tensor.

    def spread(local: Tensor) -> Spread:
        gone = 0 if local.dim() == input.dim() else sum(dim < input.axis for dim in dims)
        axis = input.axis - gone
        return input.like(local.narrow(axis, 0, 0) if is_padded else local, axis)

    local = input.local
    if is_padded:
        local = torch.cat([local, local.sum(input.axis, keepdim=True)], input.axis)
    result = func(local, *args, **kwargs)
    return spread(result) if isinstance(result, Tensor) else type(result)(list(map(spread, result)))


@rule(*named("flip"))
def flip(func: Function, input: Spread, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    if not _other_dims(given[0] if len(given) == 1 else given, input):
        return NotImplemented
    return input.like(func(input.local, *args, **kwargs))


@rule(F.cosine_similarity)
def cosine_similarity(
    func: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Any:
    return _of_pairs(x1, x2, dim, lambda a, b: func(a, b, dim, eps))


@rule(F.pairwise_distance)
def pairwise_distance(func: Function, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _of_pairs(x1, x2, -1, lambda a, b: func(a, b, *args, **kwargs))


@rule(*named("cross", torch, Tensor, torch.linalg))
def cross(func: Function, input: Tensor, other: Tensor, dim: int) -> Any:
    if input.dim() != other.dim() or not (local := broadcast([input, other])):
        return NotImplemented
    if dim is None or dim % input.dim() == input.dim() + local.from_end:
        return NotImplemented
    return local.result(func(*local.operands, dim=dim))


def _of_pairs(a: Tensor, b: Tensor, dim: int, function: Function) -> Any:
    local = broadcast([a, b])
    dims = max(a.dim(), b.dim())
    if not local or dim % dims == (axis := dims + local.from_end):
        return NotImplemented
    result = function(*local.operands)
    return Spread(result, local.rows, axis - (result.dim() < dims and dim % dims < axis))


def _with_rows_of(x: Spread, tensors: Sequence[Tensor]) -> bool:
    """Whether each of these has all of x's rows, along the same axis."""
    return all(each.dim() == x.dim() for each in tensors) and have_rows(
        tensors, x.rows.total, x.axis
    )


def _on_common_rows(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Layout]:
    spread = [x for x in tensors if isinstance(x, Spread)]
    rows = common_rows(spread)
    return [local_rows(x, rows, spread[0].axis) for x in tensors], rows


def _first_spread(tensors: Sequence[Any]) -> Spread:
    return next(x for x in tensors if isinstance(x, Spread))


@rule(*named("cat concat concatenate", torch))
def cat(func: Function, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    x, dim = _first_spread(tensors), dim if axis is None else axis
    if not _other_dims(dim, x) or not _with_rows_of(x, tensors):
        return NotImplemented
    operands, rows = _on_common_rows(tensors)
    return Spread(contiguous(torch.cat(operands, dim), x.axis), rows, x.axis)


@rule(torch.stack)
def stack(func: Function, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Any:
    x, dim = _first_spread(tensors), dim if axis is None else axis
    if not _with_rows_of(x, tensors):
        return NotImplemented
    operands, rows = _on_common_rows(tensors)
    axis = x.axis + (dim % (x.dim() + 1) <= x.axis)
    return Spread(contiguous(torch.stack(operands, dim), axis), rows, axis)


@rule(torch.hstack)
def hstack(func: Function, tensors: Sequence[Tensor]) -> Tensor:
    tensors = [x if x.dim() else x.view(1) for x in tensors]
    return torch.cat(tensors, 0 if tensors[0].dim() == 1 else 1)


@rule(torch.vstack)
def vstack(func: Function, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.dim() > 1 else x.reshape(1, x.numel()) for x in tensors])


@rule(*named("gather scatter scatter_add scatter_reduce"))
def by_index(
    func: Function, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return _by_index(func, input, dim, index, args, kwargs, None)


@rule(*named("scatter_ scatter_add_ scatter_reduce_", Tensor))
def by_index_(func: Function, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Spread):
        return NotImplemented
    result = _by_index(func, x, dim, index, args, kwargs, x.rows)
    return result if result is NotImplemented else x


def _by_index(
    func: Function,
    input: Tensor,
    dim: int,
    index: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rows: Layout | None,
) -> Any:
    tensors = [x for x in (input, index, *args, *kwargs.values()) if isinstance(x, Tensor)]
    spread = [x for x in tensors if isinstance(x, Spread)]
    if not _other_dims(dim, spread[0]) or not _with_rows_of(spread[0], tensors):
        return NotImplemented
    rows, axis = rows or common_rows(spread), spread[0].axis

    def local(value: Any) -> Any:
        return local_rows(value, rows, axis) if isinstance(value, Tensor) else value

    operands = [local(value) for value in (input, dim, index, *args)]
    return Spread(func(*operands, **{k: local(v) for k, v in kwargs.items()}), rows, axis)


@rule(F.one_hot)
def one_hot(func: Function, input: Spread, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes == -1 else input.like(func(input.local, num_classes))


@rule(F.one_hot)
def one_hot_of_all_classes(func: Function, input: Spread, num_classes: int = -1) -> Any:
    return func(input, int(input.max()) + 1) if input.numel() else NotImplemented
