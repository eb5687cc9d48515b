"""Sums, means, spreads and norms over the rows. Each worker reduces its own, and all add theirs up.

A result is plain. How many numbers went into it follows from the whole shape.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.sharded import reductions
from halograph.spread.operands import local_rows
from halograph.spread.tensor import Function, Spread, named, rule

Dim = int | Sequence[int] | None


def over_rows(x: Tensor, dim: Dim) -> tuple[int, ...] | None:
    """The axes that `dim` names, if they are valid and x is spread along one of them."""
    if not isinstance(x, Spread):
        return None
    given: Any = range(x.dim()) if dim is None else dim
    given = given if isinstance(given, list | tuple | range) else [given]
    if not all(type(axis) is int and -x.dim() <= axis < x.dim() for axis in given):
        return None
    dims = tuple(axis % x.dim() for axis in given)
    return dims if x.axis in dims and len(set(dims)) == len(dims) else None


def result_dtype(func: Function, x: Spread, *args: Any, **kwargs: Any) -> torch.dtype:
    """torch's own answer for a tiny tensor like x. So this raises what torch raises."""
    return func(x.local.new_ones([2] * x.dim()), *args, **kwargs).dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which numbers of `dtype` are added up, which every backend takes."""
    return sum_dtype(dtype) if dtype.is_floating_point or dtype.is_complex else torch.int64


def total(local: Tensor) -> Tensor:
    """Collective and differentiable: the sum over the workers, in the type and place of `local`."""
    return reductions.all_reduce(local.to(wide(local.dtype))).to(local.device, local.dtype)


def _count(x: Spread, dims: Sequence[int]) -> int:
    return math.prod(x.whole_shape[axis] for axis in dims)


def _root(powers: Tensor, degree: float) -> Tensor:
    """Its gradient at 0 is 0, as that of torch's norms and deviations."""
    is_zero = powers == 0
    return powers.masked_fill(is_zero, 1).pow(1 / degree).masked_fill(is_zero, 0)


@rule(*named("sum nansum"))
def sum_rows(
    func: Function, x: Spread, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not (dims := over_rows(x, dim)):
        return NotImplemented
    result = result_dtype(func, x, dims, dtype=dtype)
    local = x.local if dtype is None else x.local.to(dtype)
    return total(func(local, dims, keepdim, dtype=wide(result))).to(result)


@rule(*named("mean"))
def mean_rows(
    func: Function, x: Spread, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not (dims := over_rows(x, dim)):
        return NotImplemented
    result = result_dtype(func, x, dims, dtype=dtype)
    sums = total(x.local.to(result).sum(dims, keepdim, dtype=wide(result)))
    return (sums / _count(x, dims)).to(result)


@rule(*named("var std"), torch.var_mean, torch.std_mean)
def variance(
    func: Function,
    x: Spread,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool) and unbiased is None:  # As in `x.std(False)`.
        dim, unbiased = None, dim
    if not (dims := over_rows(x, dim)) or not x.is_floating_point():
        return NotImplemented
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        return NotImplemented
    if (count := _count(x, dims)) <= max(correction, 0):
        return NotImplemented
    local = x.local.to(wide(x.dtype))
    # Two passes, since a mean of squares cancels badly.
    mean = total(local.sum(dims, keepdim=True)) / count
    result = total((local - mean).square().sum(dims, keepdim)) / (count - correction)
    result = (_root(result, 2) if func.__name__.startswith("std") else result).to(x.dtype)
    if func.__name__.endswith("_mean"):
        return result, mean.reshape(result.shape).to(x.dtype, copy=True)
    return result


@rule(torch.linalg.vector_norm)
def vector_norm(
    func: Function,
    x: Spread,
    ord: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    out: None = None,
) -> Any:
    if not (dims := over_rows(x, dim)) or not x.is_floating_point():
        return NotImplemented
    if not isinstance(ord, int | float) or not ord >= 1:
        return NotImplemented
    result = result_dtype(func, x, ord, dims, dtype=dtype)
    if ord == math.inf:
        return x.like(x.local.to(result).abs()).amax(dims, keepdim)
    local = x.local.to(wide(result))
    powers = local.square() if ord == 2 else local.abs().pow(ord)
    return _root(total(powers.sum(dims, keepdim)), ord).to(result)


@rule(*named("norm"))
def norm(
    func: Function, x: Spread, p: Any = "fro", dim: Dim = None, keepdim: bool = False, **rest: Any
) -> Any:
    if not (dims := over_rows(x, dim)):
        return NotImplemented
    result_dtype(func, x, p, dim, **rest)
    p = 2 if p in ("fro", None) else p
    return vector_norm(torch.linalg.vector_norm, x, p, dims, keepdim, **rest)


@rule(torch.linalg.norm)
def vector_or_matrix_norm(
    func: Function, x: Spread, ord: Any = None, dim: Dim = None, keepdim: bool = False, **rest: Any
) -> Any:
    if not (dims := over_rows(x, dim)) or not (len(dims) == 1 or ord in ("fro", None)):
        return NotImplemented
    return norm(func, x, ord, dim, keepdim, **rest)


@rule(F.normalize)
def normalize(
    func: Function, x: Spread, p: float = 2, dim: Dim = 1, eps: float = 1e-12, out: None = None
) -> Any:
    if not over_rows(x, dim):
        return NotImplemented
    return x / x.norm(p, dim, keepdim=True).clamp_min(eps)


@rule(reductions.sum)
def sum_of_all(func: Function, values: Spread) -> Tensor:
    return values.sum(dtype=wide(values.dtype))


@rule(reductions.mean)
def mean_of_all(func: Function, values: Tensor, weight: Tensor | None = None) -> Tensor:
    """`weight` has the shape of `values`."""
    given = [values] if weight is None else [values, weight]
    first = next(each for each in given if isinstance(each, Spread))
    local = [local_rows(each, first.rows, first.axis) for each in given]
    return reductions.mean_of_rows(*local).to(first.device)
